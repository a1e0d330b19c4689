"""What the tests share: backends, comparison, and running Python elsewhere."""

import os
import platform
import shutil
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from safe_ops._kernels import backends
from safe_ops._kernels import native as kernels
from safe_ops._memory.trial import Trial, Way
from safe_ops._saved import native, stack

from .forking import run_forked

ROOT = Path(__file__).resolve().parent.parent
DEVICE = os.environ.get("SAFE_OPS_TEST_DEVICE", "cpu")
CAN_BUILD = sys.platform != "win32"
needs_extension = pytest.mark.skipif(not CAN_BUILD, reason="the extension does not build here")
HAS_NATIVE_ENGINE = CAN_BUILD and native.IS_SUPPORTED
needs_native_engine = pytest.mark.skipif(
    not HAS_NATIVE_ENGINE, reason="the guards have no extension here"
)
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork() or timer signals")
_ALL = ["cuda" if DEVICE == "cuda" else "cpp", "torch", "triton"] if CAN_BUILD else ["torch"]
BACKENDS = os.environ.get("SAFE_OPS_TEST_BACKENDS", "").split() or _ALL
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
HEARS_EVERY_POINTER = torch.__version__ >= (2, 13)
# Whether the node of an in-place op on a view shows which op that was.
SHOWS_INNER_NODE = hasattr(torch._C._functions.CopySlices, "_wrapped_node")
# torch 2.16 has TorchScript under private names only.
TORCHSCRIPT = types.SimpleNamespace(
    script=torch.jit._script.script,
    trace=torch.jit._trace.trace,
    save=torch.jit._serialization.save,
)
# torch.manual_seed() takes milliseconds: it formats a stack trace for each kind of absent device.
reseed = torch.default_generator.manual_seed if DEVICE == "cpu" else torch.manual_seed
STOCK_ERROR = "modified by an inplace operation"
EDGE_VALUES = [0.0, -0.0, float("nan"), float("inf"), -float("inf"), 1.0, -1.0, 6.0]
EDGE_VALUES += [0.3, 1e-7, -1e-7, 1e-40, -1e-40, 65504.0]


def forget_backends():
    """Each device's backend is then chosen again on its next use."""
    for device, backend in backends._chosen.items():
        if backend.name in ("cpp", "cuda"):
            kernels.load_cpu().serve(str(device), False)
            kernels.load_cpu().serve_norms(str(device), False)
    backends._chosen.clear()
    backends._with_norms.clear()


def use_backend(name):
    os.environ["SAFE_OPS_BACKEND"] = name
    forget_backends()


def require(*programs):
    """Skip without these programs, except in CI, which must have installed them."""
    if missing := [program for program in programs if not shutil.which(program)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {missing}")


def assert_same(got, wanted, *, zero_signs=True):
    """Bit for bit, but for NaN's payload, and a zero's sign where stock's own varies."""
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
    if not (zero_signs and torch.is_tensor(got) and platform.machine() == "x86_64"):
        return
    if got.is_cpu and got.is_floating_point():
        assert torch.equal(got[got == 0].signbit(), wanted[wanted == 0].signbit())


def values(*shape, dtype=torch.float32, edges=True):
    """Random values, a quarter of them NaN, infinite, zero, tiny or on a bound."""
    x = 4 * torch.randn(shape, dtype=torch.float64)
    if edges:
        special = torch.tensor(EDGE_VALUES, dtype=torch.float64)
        picks = special[torch.randint(len(special), shape)]
        x = torch.where(torch.rand(shape) < 0.25, picks, x)
    return x.to(dtype)


def measure(model, inputs, keywords, **way):
    return Trial(model, inputs, keywords, Way(**way)).measure()


def saved_bytes(function):
    """The result of function, and the bytes of the distinct storages that it saved."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(*stack.as_exact(pack, lambda tensor: tensor)):
        result = function()
    return result, sum(storage.nbytes() for storage in storages.values())


def assert_equal(got, wanted, **options):
    """Equal values, with no regard to the sign of a zero."""
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True, **options)


class EmptyMode(TorchDispatchMode):
    """Under any dispatch mode stock picks other formulas for a few ops. So stock under this one is
    the oracle for diagnose() on the plain engine, where it is a mode."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def copy_all():
    """The oracle for overwritten tensors: each is copied when it is saved."""
    return torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t)


def environment(**changes):
    """This process's environment as a user would have it. None removes a variable."""
    cleared = {"SAFE_OPS_BACKEND": None, "TRITON_INTERPRET": None}
    merged = {**os.environ, **cleared, "PYTHONPATH": ROOT, **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def python(*arguments, code=None, cwd=None, status=0, **changes):
    command = [sys.executable, *(["-c", textwrap.dedent(code)] if code else []), *arguments]
    run = subprocess.run(
        command,
        input="",
        env=environment(**changes),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert run.returncode == status, run.stdout + run.stderr
    return run


def forked(*arguments, code, cwd=".", status=0, **changes):
    """The same, for code that needs only a clean process. See run_forked() for the limits."""
    if os.name != "posix":
        return python(*arguments, code=code, cwd=cwd, status=status, **changes)
    run = run_forked(textwrap.dedent(code), arguments, environment(**changes), cwd, 900)
    assert run.returncode == status, run.stdout + run.stderr
    return run
