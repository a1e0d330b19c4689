"""Each instruction set's loops: natively under ASan and UBSan, or else emulated."""

import platform

import pytest

from ..harness import needs_extension, python
from .contract import Contract, NormContract, PoolContract
from .remote import Remote


@pytest.mark.slow
class TestLoops(Contract, NormContract, PoolContract):
    @pytest.fixture(scope="class", params=["plain", "avx2", "avx512", "neon"])
    @classmethod
    def kernels(cls, request):
        remote = Remote(request.param)
        yield remote
        remote.close()


@needs_extension
def test_choice_honours_aten_cpu_capability():
    code = "from safe_ops._kernels import native; print(native.load_cpu().instruction_set())"
    other = ("avx2", "avx2") if platform.machine() == "x86_64" else (None, "neon")
    for capability, wanted in (("default", "plain"), other):
        assert python(code=code, ATEN_CPU_CAPABILITY=capability).stdout == f"{wanted}\n"
