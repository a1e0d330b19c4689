"""protect() lets the views that stock bans be written: pieces, and a Function's outputs."""

import contextlib
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import safe_ops
from safe_ops import protect

from ..harness import assert_same

CUTS = {
    "chunk": lambda t: t.chunk(3, 1),
    "split": lambda t: torch.split(t, 2, 1),
    "split_with_sizes": lambda t: t.split([2, 2, 2], 1),
    "unbind": lambda t: t.view(2, 3, 2).unbind(1),
    "iteration": lambda t: list(t.view(3, 2, 2)),
    "pieces_of_a_piece": lambda t: torch.cat([t, t]).chunk(2)[1].chunk(3, 1),
}
SLICES = {"iteration": lambda t: [t.view(3, 2, 2)[i] for i in range(3)]}


def gradients(program, *arguments):
    torch.manual_seed(0)
    x = torch.randn(2, 6, dtype=torch.float64, requires_grad=True)
    out = program(x, *arguments)
    (first,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
    return out, first, torch.autograd.grad(first.square().sum(), x)[0]


@pytest.mark.parametrize("name", CUTS)
@pytest.mark.parametrize("relu", [torch.relu_, lambda t: safe_ops.relu(t, True)])
def test_pieces_behave_as_slices(extension, name, relu):
    def program(x, cut):
        whole = x.exp() - 1
        query, key, value = cut(whole)
        early = key * value
        query *= 0.5
        relu(key[0])
        return (query * key + early + value).sum() * whole

    slices = SLICES.get(name, lambda t: [t[:, i : i + 2] for i in (0, 2, 4)])
    if name == "pieces_of_a_piece":
        slices = lambda t: [t.clone()[:, i : i + 2] for i in (0, 2, 4)]  # noqa: E731
    with pytest.raises(RuntimeError, match="is a view and is being modified inplace"):
        gradients(program, CUTS[name])
    with protect():
        torch.testing.assert_close(gradients(program, CUTS[name]), gradients(program, slices))


def test_piece_with_no_gradient_may_take_one(extension):
    x, whole = torch.ones(2, requires_grad=True), torch.zeros(4)
    with protect():
        whole.chunk(2)[1].add_(x * 3)
    assert torch.autograd.grad(whole.sum(), x)[0].tolist() == [3, 3]


def test_what_stock_rightly_bans_stays_banned(extension):
    weight = nn.Parameter(torch.ones(4))
    with protect():
        with torch.no_grad():
            view = (weight * 1)[:]
        for whole, words in ((weight, "leaf Variable"), (view, "view")):
            with pytest.raises(RuntimeError, match=words):
                whole.chunk(2)[0].mul_(weight[:2])
    assert weight.tolist() == view.tolist() == [1] * 4
    with pytest.raises(RuntimeError, match="multiple views"):
        (weight * 1).chunk(2)[0].mul_(2)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class SeparateReverse(Reverse):
    @staticmethod
    def forward(x):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


class ReshapedExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = x.flatten().exp().view(x.shape)
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


@pytest.mark.parametrize("apply", [Reverse.apply, SeparateReverse.apply, ReshapedExp.apply])
def test_output_of_a_function_behaves_as_a_clone(extension, apply):
    def program(x, write):
        hidden = x.sin()
        return write(apply(hidden)) * hidden

    with pytest.raises(RuntimeError, match="inside a custom Function"):
        gradients(program, torch.Tensor.neg_)
    assert_same(protect(gradients)(program, torch.Tensor.neg_), gradients(program, torch.neg))


def test_function_is_left_as_it_was_found(extension):
    forward = Reverse.forward
    x = torch.ones(2, requires_grad=True)
    protect(Reverse.apply)(x * 1)
    assert Reverse.forward is forward and Reverse.apply(x)._base is x
    assert pickle.loads(pickle.dumps(Reverse)) is Reverse


def test_input_that_a_function_has_handed_on_is_not_copied(extension):
    pending = []

    class Start(Reverse):
        @staticmethod
        def forward(ctx, x):
            pending.append(torch.utils.dlpack.to_dlpack(x))
            return x

    with protect():
        out = Start.apply(torch.ones(2, requires_grad=True) * 1)
    torch.from_dlpack(pending.pop()).fill_(5)
    assert out.tolist() == [5, 5]


def test_checkpoint_is_cured_again_after_the_block(extension):
    def block(x):
        left, right = Reverse.apply(x.exp()).neg_().chunk(2, 1)
        return left.mul_(2) * right

    x = torch.randn(2, 6, requires_grad=True)
    with protect():
        outs = block(x), checkpoint(block, x, use_reentrant=False)
    assert_same(*(torch.autograd.grad(out.sum(), x) for out in outs))


@pytest.mark.slow
@pytest.mark.parametrize("guard", [protect, safe_ops.diagnose, contextlib.nullcontext])
def test_what_has_run_under_a_guard_still_compiles_and_exports(extension, guard):
    class Gate(nn.Module):
        def forward(self, x):
            left, right = Reverse.apply(x).chunk(2, 1)
            return sum((left * ReshapedExp.apply(right)).unbind(0))

    x, model = torch.randn(2, 6, requires_grad=True), Gate()
    wanted = torch.autograd.grad(protect(model)(x).sum(), x)
    torch.compiler.reset()
    with guard():
        out = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)(x)
        torch.testing.assert_close(torch.autograd.grad(out.sum(), x), wanted)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), out)
