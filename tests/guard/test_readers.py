"""A guard's cure must not mislead a reader that gets no copy."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import safe_ops
from safe_ops import InplaceError, protect
from safe_ops._autograd import read_times
from safe_ops._autograd.tensors import storage_of

from ..harness import STOCK_ERROR, assert_same
from ..ops.test_readers import gradient, start
from ..readers import READERS

CURED = {"offloaded", "view", "detached", "complex", "ctx_attribute", "ctx_data", "ctx_nest"}
GUARDS = [protect, functools.partial(safe_ops.diagnose, keep_going=True)]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("relu", [F.relu, safe_ops.relu])
def test_reader_is_cured_or_refused(extension, reader, guard, relu):
    wanted = gradient(F.relu, READERS[reader], writes=False)
    refusal = pytest.raises(RuntimeError, match=STOCK_ERROR)
    with guard():
        assert_same(gradient(relu, READERS[reader], writes=False), wanted)
    with contextlib.nullcontext() if reader in CURED else refusal, guard():
        assert_same(gradient(relu, READERS[reader], writes=True), wanted)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("relu", [F.relu, safe_ops.relu])
def test_reader_after_the_block_is_refused(extension, reader, relu):
    with pytest.raises(RuntimeError, match=STOCK_ERROR):
        gradient(protect(relu), READERS[reader], writes=True)


@pytest.mark.parametrize("reader", ["hook", "module_hook", "class", "ctx_closure", "ctx_object"])
@pytest.mark.parametrize("relu", [F.relu, safe_ops.relu])
def test_reader_of_a_clone_is_no_obstacle(extension, reader, relu):
    wanted = gradient(F.relu, READERS[reader], writes=False)
    with protect():
        assert_same(gradient(relu, lambda h: READERS[reader](h.clone()), writes=True), wanted)


@pytest.mark.parametrize("reader", ["hook", "ctx_closure", "reentrant", "checkpoint"])
def test_reader_after_the_last_write_is_no_obstacle_but_one_between_two_is(extension, reader):
    def run(write, last):
        x = start()
        h = write(x.sigmoid(), 1)
        (READERS[reader](h).sum() + last(h, 1).sum()).backward()
        return x.grad

    assert_same(protect(run)(torch.Tensor.add_, torch.add), run(torch.add, torch.add))
    with pytest.raises(InplaceError):
        protect(run)(torch.Tensor.add_, torch.Tensor.add_)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("is_hook", [False, True])
def test_refilled_buffer_is_refused_across_two_backwards(extension, order, is_hook):
    buffer, x = torch.ones(3, 4), start()

    def step(refills):
        first = (x * buffer).sum()
        if is_hook:
            second = (x + 0).sum()
            second.register_hook(lambda grad: grad * buffer.sum())
        else:
            second = checkpoint(lambda t: (t + buffer).tanh(), x, use_reentrant=False).sum()
        if refills:
            buffer.copy_(buffer + 1)
        for loss in (first, second)[::order]:
            loss.backward()

    with protect():
        with pytest.raises(InplaceError):
            step(refills=True)
        step(refills=False)  # That refill is no fault of a later step's.


@pytest.mark.parametrize("when", ["same", "nested", "earlier"])
@pytest.mark.parametrize("other_reads", [0, 500])
@pytest.mark.parametrize(("op", "saved"), [("relu", "output"), ("leaky_relu", "input")])
def test_read_counts_after_the_tensor_is_freed(extension, when, other_reads, op, saved):
    """The read may be in any backward, and any number of others may follow it."""
    constants, freed = [torch.zeros(()) for _ in range(other_reads)], []

    def run(ops):
        def read_and_free(_):
            held[saved].sum()
            held.clear()
            with torch.enable_grad():
                inner = start().sum()
                inner.register_hook(lambda grad: grad + sum(constants))
            inner.backward()
            freed.append(memory.expired())

        held = {"input": start() + 0}
        held["output"] = getattr(ops, op)(held["input"])
        memory, out = StorageWeakRef(held[saved].untyped_storage()), (held["output"] + 0).sum()
        reader = out if when == "same" else start().sum()
        reader.register_hook(read_and_free)
        if when == "nested":
            out.register_hook(lambda _: reader.backward())
        held[saved] += 1
        if when == "earlier":
            reader.backward()
        out.backward()

    with pytest.raises(RuntimeError, match=STOCK_ERROR):
        run(F)
    with pytest.raises(InplaceError, match="would get the new values"), protect():
        run(safe_ops)
    assert freed == [False, True]


def test_kept_error_of_a_hook_is_no_obstacle_to_later_steps(extension):
    """A notebook keeps the last error, and its traceback holds all that was running."""

    def step(hook):
        x = torch.zeros(4, requires_grad=True)
        y = x.exp()
        y.detach().numpy()
        loss = y.mul_(2).sum()
        if hook:
            loss.grad_fn.register_prehook(hook)
        loss.backward()
        return x.grad.tolist()

    with pytest.raises(ZeroDivisionError) as kept:
        protect(step)(lambda _: 1 / 0)
    assert protect(step)(None) == [2] * 4 and kept.traceback


def test_read_is_forgotten_with_the_last_watch(extension, no_collector):
    """Another storage may then get that address, and must not be blamed for the read."""
    with protect():
        held = [safe_ops.relu(start())]
        storage, out = storage_of(held[0]), (held[0] + 0).sum()
        out.register_hook(lambda grad: grad * held.pop().sum())
        out.backward(retain_graph=True)
    assert not held and read_times.of(storage)
    del out
    assert not read_times.of(storage)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


@pytest.mark.parametrize(
    "write",
    [
        lambda hidden, out: out.data.clamp_(0, 1),
        lambda hidden, out: hidden.data.clamp_(0, 1),
        lambda hidden, out: out.detach().numpy().fill(1),
        lambda hidden, out: out.detach().zero_(),
    ],
)
def test_unrecorded_write_beside_a_functions_view_is_refused(extension, write):
    with pytest.raises(InplaceError, match="does not record"), protect():
        hidden = start() * 2
        out = Reverse.apply(hidden)
        write(hidden, out)
        (out.square().sum() + hidden.square().sum()).backward()


def test_but_not_if_the_input_has_no_other_use(extension):
    def run():
        x = start()
        out = Reverse.apply(x * 2)
        out.data.clamp_(0, 1)
        return torch.autograd.grad(out.square().sum(), x)

    assert_same(protect(run)(), run())
