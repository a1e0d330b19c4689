"""Exemptions and recomputation go by what a thing is and does, never by what it is called."""

import contextlib

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from safe_ops import InplaceError, diagnose, protect
from safe_ops import _torch as internals

from ..harness import assert_same, needs_native_engine
from .programs import Product, Replay

each_guard = pytest.mark.parametrize(
    "guard", [lambda: protect(parameters="allow"), diagnose], ids=["protect", "diagnose"]
)


class Forgetful(Replay):
    """Saves nothing, so that no hook hears of it."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.x.detach().requires_grad_()
            return None, *torch.autograd.grad(ctx.function(x), x, grad)


RECOMPUTERS = {
    "checkpoint": lambda f, x: checkpoint(f, x, use_reentrant=False),
    "reentrant": lambda f, x: checkpoint(f, x, use_reentrant=True),
    "function": Replay.apply,
    "nested": lambda f, x: Replay.apply(lambda t: Replay.apply(f, t), x),
}
each_recomputer = pytest.mark.parametrize("way", RECOMPUTERS)


@pytest.mark.parametrize("name", ["RreluScale", "NativeBatchNorm", "Checkpoint", "CopySlices"])
@pytest.mark.parametrize("write", [torch.Tensor.zero_, lambda t: t.data.zero_()])
def test_function_that_is_named_like_an_exemption(extension, name, write):
    def program():
        x, scale = torch.ones(3, requires_grad=True), torch.full((3,), 2.0)
        y = type(name, (Product,), {}).apply(x, scale)
        write(scale)
        return torch.autograd.grad(y.sum(), x)[0].tolist()

    assert protect(program)() == [2] * 3
    with pytest.raises(InplaceError):
        diagnose(program)()


@pytest.mark.parametrize("hooks", [contextlib.nullcontext, save_on_cpu])
def test_buffer_that_is_batch_norms_weight_is_no_statistic(extension, hooks):
    x, upstream = torch.randn(5, 3, requires_grad=True), torch.randn(5, 3)

    def program(factor=5):
        scale = torch.ones(3)
        with hooks():
            y = F.batch_norm(x, torch.zeros(3), torch.ones(3), scale, None, training=True)
        scale.data.mul_(factor)
        return torch.autograd.grad(y, x, upstream)

    assert_same(protect(program)(), program(1))
    with pytest.raises(InplaceError):
        diagnose(program)()


CHANGES = {
    "rebound": lambda w: setattr(w, "data", w.data * 5),
    "transposed": lambda w: w.t_(),
    "set": lambda w: w.set_(w * 5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_tensor_that_moves_while_foreign_hooks_hold_it(extension, change):
    def program(is_recomputed):
        x, table = torch.ones(2, 2, requires_grad=True), torch.tensor([[1.0, 2], [3, 4]])
        with save_on_cpu():
            y = (
                checkpoint(lambda t: (t * table).sin(), x, use_reentrant=False)
                if is_recomputed
                else x * table
            )
        CHANGES[change](table)
        return torch.autograd.grad(y.sum(), x)[0].tolist()

    assert protect(program)(False) == [[1, 2], [3, 4]]
    for guard in (protect, diagnose):
        with pytest.raises(InplaceError):
            guard(program)(True)


@pytest.mark.parametrize("is_stepped", [False, True])
def test_function_that_recomputes_from_nothing_that_it_saved(extension, is_stepped):
    inner, outer, x = nn.Linear(3, 3), nn.Linear(3, 3), torch.randn(2, 3, requires_grad=True)
    wanted = torch.autograd.grad(outer(inner(x)).exp().sum(), x)
    with protect(parameters="allow"):
        loss = outer(Forgetful.apply(inner, x)).exp().sum()
        if not is_stepped:
            return assert_same(torch.autograd.grad(loss, x), wanted)
        with torch.no_grad():
            torch._foreach_add_([inner.weight, outer.weight], 1)
        with pytest.raises(InplaceError, match="recomputes"):
            loss.backward()


@each_recomputer
def test_cure_does_not_hide_a_recomputation_from_new_weights(extension, way):
    inner, outer, x = nn.Linear(3, 3), nn.Linear(3, 3), torch.randn(2, 3, requires_grad=True)
    with protect(parameters="allow"):
        loss = outer(RECOMPUTERS[way](inner, x)).sum()
    with torch.no_grad():
        torch._foreach_add_([inner.weight, outer.weight], 1)
    with pytest.raises(InplaceError, match="recomputes"):
        loss.backward()
    assert x.grad is None


@each_recomputer
def test_nor_does_the_cure_of_a_write_that_nothing_heard(extension, way):
    arrays = numpy.ones((2, 3), dtype=numpy.float32)
    (inner, outer), x = map(torch.from_numpy, arrays), torch.ones(3, requires_grad=True)
    with protect():
        loss = (RECOMPUTERS[way](lambda t: (t + inner).sin(), x) * outer).sum()
    arrays += 1
    torch.autograd.graph.increment_version([inner, outer])
    with pytest.raises(InplaceError, match="recomputes"):
        loss.backward()


@each_guard
@each_recomputer
@pytest.mark.parametrize("write", [*CHANGES.values(), lambda w: w.data.add_(1), torch.Tensor.neg_])
@needs_native_engine
def test_change_to_what_nothing_saved_is_refused_before_any_gradient(guard, way, write):
    layer, shift, x = nn.Linear(3, 3), torch.randn(3, 3), torch.randn(3, 3, requires_grad=True)
    with guard():
        loss = RECOMPUTERS[way](lambda t: (layer(t) + shift).sin(), x).sum()
    write(shift)
    with pytest.raises(InplaceError, match="it has read the new values") as error:
        loss.backward()
    assert layer.weight.grad is None and x.grad is None
    assert guard is not diagnose or error.value.written_at.filename == __file__


def test_function_that_keeps_a_weight_without_saving_it():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.weight = weight
            return x * weight

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.weight, None

    x, weight = torch.ones(3, requires_grad=True), nn.Parameter(torch.ones(3))
    with protect(parameters="allow"):
        loss = (Scale.apply(x, weight) * weight).sum()
    with torch.no_grad():
        weight += 1
    assert torch.autograd.grad(loss, x)[0].tolist() == [1] * 3


@each_guard
@each_recomputer
def test_writes_that_a_recomputation_does_not_read_are_no_fault(guard, way):
    block = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, momentum=None), nn.ReLU(True))
    x = torch.randn(5, 3, requires_grad=True)

    def gradient(call):
        rows, loss, x.grad = torch.zeros(2, 3), 0, None
        for t in range(2):
            rows[t] = t + 1
            out = call(lambda h, t=t: block(h + rows[t]).exp(), x)
            loss = loss + out.sum()
        loss.backward(torch.empty(()).fill_(2))
        return x.grad

    wanted = gradient(lambda f, h: f(h))
    with guard():
        torch.testing.assert_close(gradient(RECOMPUTERS[way]), wanted)


def test_our_own_alias_is_not_taken_for_a_rebound_input():
    """The input that a checkpoint unpacks can get the address of an alias that has been freed."""
    x = torch.ones(3, requires_grad=True)
    with protect():
        out = checkpoint(lambda h: h.sin().exp(), x, use_reentrant=False)
        readers = [internals.version_reader(x) for _ in range(2000)]
        del readers
        out.sum().backward()
    torch.testing.assert_close(x.grad, x.cos() * x.sin().exp())


def test_cure_is_not_refused_for_a_function_that_recomputes_nothing(extension):
    x, weight = torch.ones(3, requires_grad=True), nn.Parameter(torch.full((3,), 2.0))
    with protect(parameters="allow"):
        loss = Product.apply(x * weight, x).sum()
    weight.detach().numpy()[:] = 7
    assert torch.autograd.grad(loss, x, create_graph=True)[0].tolist() == [4] * 3
