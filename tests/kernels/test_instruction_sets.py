"""Each instruction set's loops: natively under ASan and UBSan, or else emulated."""

import platform

import pytest

from ..harness import needs_extension, python
from .contract import Contract, NormContract
from .remote import Remote


@pytest.mark.slow
class TestLoops(Contract, NormContract):
    @pytest.fixture(scope="class", params=["plain", "avx2", "avx512", "neon"])
    def kernels(self, request):
        remote = Remote(request.param)
        yield remote
        remote.close()


@needs_extension
def test_choice_honours_aten_cpu_capability():
    assert "cpp with plain" in python("-m", "safe_ops", ATEN_CPU_CAPABILITY="default").stdout
    if platform.machine() == "x86_64":
        assert "cpp with avx2" in python("-m", "safe_ops", ATEN_CPU_CAPABILITY="avx2").stdout
    else:
        assert "cpp with neon" in python("-m", "safe_ops", ATEN_CPU_CAPABILITY=None).stdout
