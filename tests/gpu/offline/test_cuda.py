"""All that can be shown of the CUDA kernels without a GPU."""

import pytest
import torch

from safe_ops import _build
from safe_ops._kernels import native
from safe_ops._kernels.formulas import FORMULAS

from ...harness import python
from ...kernels.contract import Contract
from ...kernels.remote import Remote
from .disassembly import functions, has_wide, spills


class TestThreadBodiesOnTheHost(Contract):
    """Every block and thread of the real launch shape, under ASan and UBSan."""

    @pytest.fixture(scope="class")
    def kernels(self):
        remote = Remote("cuda")
        yield remote
        remote.close()


@pytest.fixture(scope="module")
def library():
    python("-m", "safe_ops", "build", "--cuda-arch", "8.0", "9.0")
    return _build.obtain(_build.cuda_recipe([80, 90]))


def test_links_and_loads_with_no_compiler_and_starts_no_gpu(library, monkeypatch):
    monkeypatch.setattr(_build, "obtain", None)
    assert native.load_cuda([86, 90]) is native.load_cpu()
    assert not torch.cuda.is_initialized()


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_hot_kernels_move_128_bits_and_none_spills(library, architecture):
    kernels = functions(library, "--gpu-architecture", architecture)
    maps = {name: code for name, code in kernels.items() if "MapThread" in name}
    (pack,) = (code for name, code in kernels.items() if "PackThread" in name)
    assert len(maps) == 4 * len(FORMULAS) and len(kernels) == len(maps) + 1 + 4 * 5
    assert [name for name, code in maps.items() if not has_wide("LDG", code)] == []
    assert [name for name, code in maps.items() if not has_wide("STG", code)] == []
    assert has_wide("LDG", pack)
    assert [name for name, code in kernels.items() if spills(code)] == []
