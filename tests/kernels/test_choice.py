"""Choosing a backend. The GPU's part is played by stand-ins."""

import sys
import types
import warnings

import pytest
import torch

import safe_ops
from safe_ops._build import Unsupported
from safe_ops._kernels import backends, native, reference
from safe_ops._kernels.check import check
from safe_ops._kernels.formulas import FORMULAS

from ..harness import forget_backends, forked, needs_extension, python, use_backend

GPU = torch.device("cuda", 0)


def test_unknown_name_is_an_error_before_any_write():
    use_backend("fast")
    x = -torch.ones(3)
    with pytest.raises(ValueError, match=r"'fast'.*cpp, cuda, triton, torch"):
        safe_ops.relu(x, inplace=True)
    assert x.sum() == -3


@needs_extension
@pytest.mark.parametrize("name", ["cuda", "nvrtc", "triton"])
def test_gpu_backend_leaves_the_cpu_alone(monkeypatch, name):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    use_backend(name)
    assert safe_ops.active_backend("cpu") == "cpp"


def _unbuildable(device):
    raise RuntimeError("nvcc was not found")


def _unsupported(device):
    raise Unsupported("this is ROCm")


def _wrong(device):
    def pack(flags, invert, mask):
        reference.pack(flags, not invert, mask)

    return types.SimpleNamespace(**{**vars(reference), "pack": pack})


@pytest.fixture
def gpu(monkeypatch):
    extension = types.SimpleNamespace(serve=lambda *_: None, serve_norms=lambda *_: None)
    state = types.SimpleNamespace(capturing=False, loaders={})
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.capturing)
    monkeypatch.setattr(backends, "check", lambda kernels, *_: check(kernels, torch.device("cpu")))
    monkeypatch.setattr(backends, "_LOADERS", state.loaders)
    state.loaders.update(
        nvcc=lambda _: reference, nvrtc=lambda _: reference, triton=lambda _: reference
    )
    use_backend("")
    monkeypatch.setattr(native, "load_cpu", lambda: extension)
    yield state
    forget_backends()


@pytest.mark.parametrize(
    ("broken", "chosen", "cause"),
    [
        ({}, "cuda", None),
        ({"nvcc": _unbuildable}, "cuda", None),
        ({"nvcc": _wrong}, "cuda", None),
        ({"nvcc": _unbuildable, "nvrtc": _unbuildable}, "triton", "nvcc was not found"),
        ({"nvcc": _unbuildable, "nvrtc": _wrong}, "triton", "disagrees with stock PyTorch on pack"),
        ({"nvcc": _unbuildable, "nvrtc": _wrong, "triton": _wrong}, "torch", "nvcc was not found"),
        ({"nvcc": _unsupported, "nvrtc": _unsupported}, "triton", None),
    ],
)
def test_gpu_order_with_one_warning(gpu, broken, chosen, cause):
    gpu.loaders.update(broken)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [backends.backend_for(GPU).name for _ in range(2)] == [chosen] * 2
    assert [cause in str(warning.message) for warning in caught] == [True] * bool(cause)


@pytest.mark.parametrize("loader", [_unbuildable, _wrong])
def test_forced_backend_that_fails_raises(gpu, loader):
    gpu.loaders.update(nvcc=loader, nvrtc=loader)
    use_backend("cuda")
    with pytest.raises(RuntimeError, match="SAFE_OPS_BACKEND=cuda cannot run on cuda"):
        backends.backend_for(GPU)


def test_each_gpu_is_judged_alone(gpu):
    def only_on_the_second(device):
        return reference if device.index else _unbuildable(device)

    gpu.loaders.update(nvcc=only_on_the_second, nvrtc=only_on_the_second)
    with pytest.warns(RuntimeWarning, match="triton backend on cuda:0"):
        names = [backends.backend_for(torch.device("cuda", index)).name for index in (0, 1)]
    assert names == ["triton", "cuda"]


def test_check_may_synchronise_in_sync_debug_mode(monkeypatch):
    modes = [2]
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: modes[-1])
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    monkeypatch.setattr("safe_ops._kernels.check._compare", lambda *_: modes.append("checked"))
    check(reference, GPU)
    assert modes == [2, 0, "checked", 2]


@needs_extension
@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=lambda: (threading.main_thread().join(), ask())).start()",
        "atexit.register(ask)",
    ],
)
def test_first_use_after_the_main_thread_has_ended(start):
    code = f"""
        import atexit, threading, safe_ops
        ask = lambda: print(safe_ops.active_backend("cpu"))
        {start}
    """
    run = python(code=code)
    assert (run.stdout, run.stderr) == ("cpp\n", "")


@needs_extension
def test_fork_during_the_first_use():
    code = """
        import os, signal, threading, time, safe_ops
        from safe_ops._kernels import backends
        check, begun = backends.check, threading.Event()
        backends.check = lambda *args: (begun.set(), time.sleep(0.5), check(*args))
        threading.Thread(target=safe_ops.active_backend, args=("cpu",)).start()
        begun.wait()
        if not os.fork():
            signal.alarm(60)
            print(safe_ops.active_backend("cpu"), flush=True)
            os._exit(0)
        os.wait()
    """
    assert python(code=code).stdout == "cpp\n"


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_cpu_kernels_use_torchs_threads():
    code = """
        import torch, safe_ops, os, time
        torch.set_num_threads(3)
        safe_ops.active_backend("cpu")
        time.sleep(0.2)  # The threads of the check end.
        x, before = torch.empty(2**20), set(os.listdir("/proc/self/task"))
        safe_ops.relu(x)
        print(len(set(os.listdir("/proc/self/task")) - before))
    """
    assert python(code=code, SAFE_OPS_BACKEND="cpp", MKL_DYNAMIC="FALSE").stdout == "2\n"


def test_nvrtc_can_be_forced_beside_a_toolkit(gpu):
    use_backend("nvrtc")
    assert backends.backend_for(GPU)[::2] == ("cuda", "built by nvrtc; set by SAFE_OPS_BACKEND")


def test_first_use_waits_for_the_end_of_a_capture(gpu):
    gpu.capturing = True
    assert backends.backend_for(GPU).name == "torch"
    gpu.capturing = False
    assert backends.backend_for(GPU).name == "cuda"
    use_backend("triton")
    gpu.capturing = True
    with pytest.raises(RuntimeError, match="Warm up first"):
        backends.backend_for(GPU)


@pytest.mark.parametrize(
    ("gpu", "runs"), [(80, True), (86, True), (90, True), (120, True), (75, False)]
)
def test_cuda_library_serves_its_own_and_later_gpus(tmp_path, gpu, runs):
    assert native.runs_on(tmp_path / "cuda-0123-sm80-sm90.so", gpu) == runs


def test_cubin_serves_only_its_own_generation(tmp_path):
    served = [a for a in (75, 80, 86, 89, 90) if native.runs_on(tmp_path / "nvrtc-sm86.cubin", a)]
    assert served == [86, 89]


def test_import_compiles_patches_and_starts_nothing(tmp_path):
    code = """
        import sys, torch
        forward = torch.nn.ReLU.forward
        import safe_ops
        assert torch.nn.ReLU.forward is forward and not safe_ops.is_patched()
        assert not torch.cuda.is_initialized()
        assert not {"triton", "torch._dynamo"} & set(sys.modules)
    """
    forked(code=code, SAFE_OPS_CACHE_DIR=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", FORMULAS)
def test_check_finds_one_wrong_element_in_any_formulas_main_loop(name):
    def damaged(part):
        def map(formula, *arguments):
            reference.map(formula, *arguments)
            if formula == name:
                arguments[part].view(torch.uint8)[300] ^= 64

        return types.SimpleNamespace(**{**vars(reference), "map": map})

    for part in (-2, -1) if FORMULAS[name].activation else (-2,):
        with pytest.raises(RuntimeError, match=f" {name} in "):
            check(damaged(part), torch.device("cpu"))


def test_platform_that_can_never_build_does_not_warn(tmp_path):
    code = """
        import sys, torch, safe_ops
        sys.platform = "win32"
        safe_ops.protect(safe_ops.relu)(torch.ones(2, requires_grad=True))
        print(safe_ops.active_backend("cpu"))
    """
    run = forked(code=code, SAFE_OPS_CACHE_DIR=tmp_path)
    assert (run.stdout, run.stderr) == ("torch\n", "")


def test_check_takes_a_zero_of_either_sign():
    """Stock's own relu(-0.0) differs between its releases and devices."""

    def map(formula, a, b, x, other, repeat, out, mask):
        reference.map(formula, a, b, x, other, repeat, out, mask)
        out[out == 0] = -0.0

    assert (
        check(types.SimpleNamespace(**{**vars(reference), "map": map}), torch.device("cpu")) is None
    )
