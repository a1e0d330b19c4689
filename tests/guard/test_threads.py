"""A guard's records are the process's, and one thread may add to them while another reads."""

import collections
import contextlib
import itertools
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from safe_ops import InplaceError, diagnose, protect, relu
from safe_ops._autograd.weak import SharedWeakValues

pytestmark = pytest.mark.usefixtures("extension")


@contextlib.contextmanager
def beside(guard, work):
    """Another thread does the work before each line that this one runs, up to twice for a line."""
    visits, other, tracer = collections.Counter(), contextlib.ExitStack(), sys.gettrace()

    def trace(frame, event, _):
        place = frame.f_code, frame.f_lineno
        if event == "line" and visits[place] < 2:
            visits[place] += 1
            pool.submit(work).result(timeout=60)
        module = frame.f_globals.get("__name__", "")
        return trace if module.startswith("safe_ops") or "weak" in module else None

    with ThreadPoolExecutor(1) as pool:
        pool.submit(other.enter_context, guard()).result()
        sys.settrace(trace)
        try:
            yield
        finally:
            sys.settrace(tracer)
            pool.submit(other.close).result()
    assert visits


def leaf():
    return torch.zeros(4, requires_grad=True)


def test_cure_beside_new_hooks():
    hooked, x = [], leaf()

    def hook():
        hooked.append(leaf())
        hooked[-1].register_hook(torch.clone)

    with protect():
        y = x.exp()
        y.detach().numpy()
        loss = y.mul_(2).sum()
        with beside(protect, hook):
            loss.backward()
    assert x.grad.tolist() == [2] * 4


def test_backward_beside_the_freeing_of_overwritten_tensors():
    """A backward looks at every overwritten tensor that lives, even one of another graph."""
    others, x = [relu(leaf()).add_(1) for _ in range(1000)], leaf()

    def free():
        del others[:1]

    loss = relu(x + 1).add_(1).sum()
    with beside(contextlib.nullcontext, free):
        loss.backward()
    assert x.grad.tolist() == [1] * 4 and 0 < len(others) < 1000


def test_refusal_beside_new_hooks_outside_any_guard():
    def hooks(count=1):
        for _ in range(count):
            leaf().register_hook(torch.clone)

    with protect(), ThreadPoolExecutor(1) as unguarded:
        unguarded.submit(hooks, 20_000).result()  # More than a guard remembers.
        y = leaf().exp()
        unguarded.submit(y.register_hook, torch.clone).result()
        loss = y.mul_(2).sum()
        with (
            pytest.raises(RuntimeError, match="outside the guard"),
            beside(contextlib.nullcontext, hooks),
        ):
            loss.backward()


@pytest.mark.parametrize("line", range(4))
def test_two_threads_get_one_value(line):
    table, lines, got = SharedWeakValues(), itertools.count(), []

    def ask():
        if next(lines) == line:
            got.append(table.setdefault(0, set()))

    with beside(contextlib.nullcontext, ask):
        got.append(table.setdefault(0, set()))
    assert got[0] is got[1] is table.get(0)
    value = weakref.ref(got[0])
    got.clear()
    assert value() is None
    assert not table._references


def test_step_beside_a_forward():
    x = leaf()
    with protect(), beside(protect, leaf().exp):
        x.exp().mul_(2).sum().backward()
    assert x.grad.tolist() == [2] * 4


def test_backward_beside_uses_of_old_tensors():
    x = leaf()
    with diagnose():
        old = itertools.cycle([x * 2 for _ in range(1000)])
        x.sum().backward()
        with beside(diagnose, lambda: next(old) + 1):
            x.sum().backward()
    assert x.grad.tolist() == [2] * 4


def test_diagnosis_beside_writes_and_backwards():
    with diagnose():
        y = leaf().exp()
        y.add_(1)
        with (
            pytest.raises(InplaceError, match=r"y\.add_\(1\)"),
            beside(diagnose, lambda: (leaf() * 2).add_(1).sum().backward()),
        ):
            y.sum().backward()


def test_diagnosis_beside_new_inference_tensors():
    made = []

    @torch.inference_mode()
    def infer():
        made.append(torch.ones(4))

    with diagnose():
        infer()
        with pytest.raises(InplaceError, match="Made in inference mode"), beside(diagnose, infer):
            made[0] * leaf()
