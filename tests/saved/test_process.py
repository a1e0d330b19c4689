"""A guard leaves the process as it was, whatever ends first or breaks in."""

import contextlib
import itertools

import pytest
import torch
from torch.autograd.graph import save_on_cpu

from safe_ops import InplaceError, diagnose, protect
from safe_ops import _torch as internals

from ..harness import STOCK_ERROR, forked, needs_extension, needs_posix, python

each_backend = pytest.mark.parametrize(
    "backend_name", [pytest.param("cpp", marks=needs_extension), "torch"]
)


def overwritten():
    x, scale = torch.ones(1, requires_grad=True), torch.ones(1)
    y = x * scale
    scale.mul_(5)
    try:
        return {1: "cured", 5: "unchecked"}[torch.autograd.grad(y, x)[0].item()]
    except InplaceError:
        return "diagnosed"
    except RuntimeError as error:
        assert STOCK_ERROR in str(error)
        return "stock"


@pytest.mark.parametrize("starts", list(itertools.permutations(range(3))), ids=str)
def test_guards_and_foreign_hooks_end_in_any_order(extension, starts):
    push = torch._C._autograd._push_saved_tensors_default_hooks
    for stops in itertools.permutations(range(3)):
        contexts, names = [protect(), diagnose(), save_on_cpu()], ["cured", "diagnosed"]
        active = list(starts)
        for number in starts:
            contexts[number].__enter__()
        for number in stops:
            contexts[number].__exit__(None, None, None)
            active.remove(number)
            guards = [names[n] for n in active if n < 2]
            assert overwritten() == (guards[-1] if guards else "unchecked" if active else "stock")
        assert internals.top_hooks() is None and not internals.in_dispatch_mode()
        assert torch._C._autograd._push_saved_tensors_default_hooks is push


def test_guard_outlives_the_hooks_that_it_was_started_in(extension):
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(packed.append, lambda _: None):
        guard = protect().start()
    with contextlib.closing(type("Stopper", (), {"close": staticmethod(guard.stop)})):
        assert overwritten() == "cured" and not packed


@pytest.mark.slow
@each_backend
def test_deep_graph_is_freed(backend_name):
    code = """
        import torch, safe_ops
        # 30,000 is enough to overflow the stack, and plain PyTorch is slow.
        def chain(step, depth=100_000 if safe_ops.active_backend("cpu") == "cpp" else 40_000):
            state = torch.ones(4, requires_grad=True)
            for _ in range(depth):
                state = step(state)
            state = state.sum()
            state.backward()
        with safe_ops.protect():
            scale = torch.ones(4)
            chain(lambda state: (state * scale.neg_()).tanh().add_(0.1))
        with safe_ops.diagnose():
            chain(torch.tanh)
        chain(lambda state: safe_ops.relu(state.tanh(), inplace=True), 40_000)
    """
    forked(code=code, SAFE_OPS_BACKEND=backend_name)


@pytest.mark.slow
@each_backend
@needs_posix
def test_fork_while_another_thread_copies(backend_name):
    code = """
        import os, signal, threading, torch, safe_ops
        torch.set_num_threads(1)
        done = threading.Event()

        @safe_ops.protect
        def overwrite(size):
            x = torch.zeros(size, requires_grad=True)
            y = x.exp()
            y.add_(1)
            return torch.autograd.grad(y.sum(), x)[0].mean().item()

        def work():
            while not done.is_set():
                overwrite(1 << 22)

        overwrite(1)
        thread = threading.Thread(target=work)
        thread.start()
        try:
            for _ in range(40):
                if not (child := os.fork()):
                    signal.alarm(20)
                    os._exit(overwrite(4) != 1)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            done.set()
    """
    forked(code=code, SAFE_OPS_BACKEND=backend_name)


@pytest.mark.slow
@each_backend
@needs_posix
def test_started_guard_survives_a_thousand_interrupts(backend_name):
    code = """
        import random, signal, sys, torch, safe_ops
        from tests.saved.test_process import internals, overwritten
        torch.set_num_threads(1)
        sys.unraisablehook = lambda _: None
        model = safe_ops.convert(torch.nn.Sequential(
            torch.nn.Conv1d(2, 2, 1), torch.nn.ReLU(True), torch.nn.AvgPool1d(2)))
        draw, is_armed = random.Random(0), False

        def interrupt(*_):
            if is_armed:
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        for guard, wanted in ((safe_ops.protect(), "cured"), (safe_ops.diagnose(), "diagnosed")):
            guard.start()
            assert overwritten() == wanted
            model(torch.ones(1, 2, 4)).sum().backward()
            for _ in range(1000):
                try:
                    is_armed = True
                    signal.setitimer(signal.ITIMER_REAL, draw.uniform(1e-5, 2e-3))
                    for _ in range(20):
                        assert overwritten() == wanted
                        model(torch.ones(1, 2, 4)).sum().backward()
                    is_armed = False
                except KeyboardInterrupt:
                    is_armed = False
                except SystemError as error:
                    # An in-place op calls any function mode once, and leaves its error pending.
                    is_armed = False
                    assert wanted == "diagnosed" and type(error.__cause__) is KeyboardInterrupt
                # An interrupt can break stock's own no_grad.
                torch.set_grad_enabled(True)
            assert overwritten() == wanted
            guard.stop()
            assert overwritten() == "stock"
            assert internals.top_hooks() is None and not internals.in_dispatch_mode()
    """
    forked(code=code, SAFE_OPS_BACKEND=backend_name)


@needs_extension
def test_heap_thresholds_are_left_alone():
    code = """
        import ctypes, torch, safe_ops
        class Info(ctypes.Structure):
            _fields_ = [(f"field{i}", ctypes.c_size_t) for i in range(10)]
        libc = ctypes.CDLL(None)
        libc.mallinfo2.restype = Info
        safe_ops.active_backend("cpu")
        safe_ops.relu(torch.ones(1 << 16))
        mapped = libc.mallinfo2().field3
        libc.malloc(30 << 20)
        print(libc.mallinfo2().field3 - mapped)
    """
    assert python(code=code).stdout == "1\n"
