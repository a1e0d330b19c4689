"""All that can be shown of the CUDA kernels without a GPU."""

import re
import shutil

import pytest
import torch

from safe_ops import _build
from safe_ops._kernels import native
from safe_ops._kernels.formulas import FORMULAS
from safe_ops._saved import native as native_engine

from ...harness import ROOT, python
from ...install.compilers import NO_COMPILER
from ...kernels.contract import Contract, NormContract, PoolContract
from ...kernels.remote import Remote
from .disassembly import bytes_in_flight, functions, has_wide, spills


class TestThreadBodiesOnTheHost(Contract, NormContract, PoolContract):
    """Every block and thread of the real launch shape, under ASan and UBSan."""

    @pytest.fixture(scope="class")
    @classmethod
    def kernels(cls):
        remote = Remote("cuda")
        yield remote
        remote.close()


@pytest.fixture(scope="module")
def library():
    python("-m", "safe_ops", "build", "--cuda-arch", "8.0", "9.0")
    return _build.obtain(_build.cuda_target([80, 90]))


def test_links_and_loads_with_no_compiler_and_starts_no_gpu(library, monkeypatch):
    monkeypatch.setattr(_build.cache, "obtain", None)
    for capability in [(8, 6), (9, 0)]:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, c=capability: c)
        assert native.load_nvcc_build(torch.device("cuda", 0)) is native.load_cpu()
    assert not torch.cuda.is_initialized()


def without_nvcc(code, cache):
    hide = """
        import sys
        from safe_ops import __main__, _build
        from safe_ops._kernels import native
        _build.tools.TOOLKIT = "/nonexistent"
    """
    variables = {**NO_COMPILER, "CUDA_HOME": None, "CUDA_PATH": None, "SAFE_OPS_CACHE_DIR": cache}
    return python(code=f"{hide}    {code}", **variables)


@pytest.fixture(scope="module")
def nvrtc_cache(tmp_path_factory):
    cache = tmp_path_factory.mktemp("nvrtc")
    for library in (native.load_cpu(), native.launcher(), native_engine.load()._extension):
        shutil.copy(library.__file__, cache)
    run = without_nvcc("sys.exit(__main__.main(['build', '--cuda-arch', '8.0', '9.0']))", cache)
    assert "using NVRTC" in run.stdout and run.stderr.count("compiling its nvrtc") == 2
    return cache


def test_builds_with_no_nvcc_and_then_needs_no_compiler(nvrtc_cache):
    load = "sys.modules['cuda.bindings'] = None; native.cubin_for(86), native.cubin_for(90)"
    assert without_nvcc(load, nvrtc_cache).stderr == ""
    (cubin,) = nvrtc_cache.glob("nvrtc-*-sm90-*.cubin")
    whole = cubin.read_bytes()
    cubin.write_bytes(whole[:-9])
    without_nvcc("native.cubin_for(90)", nvrtc_cache)
    assert len(cubin.read_bytes()) == len(whole)


@pytest.mark.parametrize("compiler", ["nvcc", "nvrtc"])
@pytest.mark.parametrize("architecture", [80, 90])
def test_hot_kernels_move_128_bits_and_none_spills(library, nvrtc_cache, compiler, architecture):
    if compiler == "nvcc":
        kernels = functions(library, "--gpu-architecture", f"sm_{architecture}")
    else:
        (cubin,) = nvrtc_cache.glob(f"nvrtc-*-sm{architecture}-*.cubin")
        kernels = functions(cubin)
    maps = {name: code for name, code in kernels.items() if "MapThread" in name}
    (pack,) = (code for name, code in kernels.items() if "PackThread" in name)
    assert len(maps) == 4 * len(FORMULAS)
    assert [name for name, code in maps.items() if not has_wide("LDG", code)] == []
    assert [name for name, code in maps.items() if not has_wide("STG", code)] == []
    assert has_wide("LDG", pack)
    norms = [code for name, code in kernels.items() if re.search("NormThread(?!Id|_double)", name)]
    assert norms and all(has_wide("LDG", c) and has_wide("STG", c) for c in norms)
    # Note [A norm's rows]: 64 bytes of x, and as many of the gradient.
    rows = {name: code for name, code in kernels.items() if "RowsThread" in name}
    assert all(any(formula in name for name in rows) for formula in ("Clamp", "Silu", "Mish"))
    least = {name: 128 if "Gradient" in name else 64 for name in rows}
    assert [name for name, code in rows.items() if bytes_in_flight(code) < least[name]] == []
    assert [name for name, code in kernels.items() if spills(code)] == []
    (leak,) = (code for name, code in maps.items() if "LeakyRelu" in name and "BFloat16" in name)
    assert re.search(r"F2FP?\.BF16", leak)


def test_edit_to_a_cuda_header_leaves_the_cpus_library(monkeypatch, tmp_path):
    monkeypatch.setattr(_build.targets, "SOURCES", tmp_path / "csrc")
    sources = shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    targets = _build.cpu_target(), _build.launcher_target(), _build.cuda_target([90])
    before = [target.stem for target in targets]
    (sources / "kernels" / "cuda" / "norm_rows.h").write_text("// Edited.")
    assert [target.stem == old for target, old in zip(targets, before, strict=True)] == [1, 0, 0]
