"""A result has stock's strides, even in dimensions of size 1. They decide what is a view of it."""

import random

import pytest
import torch
import torch.nn.functional as F

import safe_ops

from ..table import each_op


def laid_out(shape, draw):
    """A permuted tensor. It may be sliced or expanded, with any stride where its size is 1."""
    order = draw.sample(range(len(shape)), len(shape))
    if draw.random() < 0.5:
        order = sorted(order)
        order = [*order[:1], *order[2:], *order[1:2]] if draw.random() < 0.7 else order
    strides, step, gaps = [0] * len(shape), 1, draw.random() < 0.3
    for dim in reversed(order):
        step *= draw.choice([1, 2]) if gaps else 1
        strides[dim] = step
        step *= shape[dim]
        if shape[dim] == 1 and draw.random() < 0.5:
            strides[dim] = draw.choice([0, 1, 2, 6, 100])
        elif gaps and draw.random() < 0.1:
            strides[dim] = 0
    return torch.randn(max(step, 1)).as_strided(shape, strides).requires_grad_()


def inputs(count, dims=(1, 2, 3, 4, 4, 4, 5)):
    draw = random.Random(0)
    for _ in range(count):
        yield laid_out([draw.choice([1, 1, 2, 3]) for _ in range(draw.choice(dims))], draw), draw


def assert_laid_out_alike(ours, stock, x, *others):
    wanted = stock(x, *others)
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            got = ours(x, *others)
        assert got.stride() == wanted.stride(), [(t.shape, t.stride()) for t in (x, *others)]
    return got, wanted


@each_op()
def test_every_op(backend, op):
    for x, draw in inputs(25 if backend == "triton" else 400):
        operands = [
            laid_out(t.shape, draw).detach() if t.is_floating_point() else t for t in op.operands(x)
        ]
        torch.testing.assert_close(*assert_laid_out_alike(op, op.stock, x, *operands))


def test_pooling(backend):
    for x, _ in inputs(25 if backend == "triton" else 400, dims=(3, 4, 4)):
        assert_laid_out_alike(
            lambda x: safe_ops.relu_max_pool2d(x, 1), lambda x: F.max_pool2d(F.relu(x), 1), x
        )


@pytest.mark.parametrize("name", [None, "relu", "relu6", "silu"])
@pytest.mark.parametrize("has_residual", [False, True])
def test_fused_norm(backend, name, has_residual):
    def ours(x, residual=None):
        return safe_ops.batch_norm_act(x, *statistics, activation=name, residual=residual)

    def stock(x, residual=None):
        out = F.batch_norm(x, *statistics)
        out = out if residual is None else out + residual
        return getattr(F, name)(out) if name else out

    for x, draw in inputs(10 if backend == "triton" else 400, dims=(2, 3, 4, 4, 4, 5)):
        statistics = torch.zeros(x.size(1)), torch.ones(x.size(1))
        residuals = [laid_out(x.shape, draw)] * has_residual
        torch.testing.assert_close(*assert_laid_out_alike(ours, stock, x, *residuals))


@pytest.mark.parametrize(
    "op",
    [
        F.relu,
        lambda x: F.leaky_relu(x, 0.1),
        F.relu6,
        lambda x: F.threshold(x, 0, 1),
        F.dropout,
        lambda x: x.masked_fill(x.detach() > 0, 1),
        lambda x: F.max_pool2d(x, 1),
        lambda x: F.max_pool1d(x.flatten(2), 1),
    ],
)
def test_patch(extension, op):
    cases = [(x, op(x).stride()) for x, _ in inputs(300, dims=(3, 4, 4))]
    with safe_ops.patch(ops="all"):
        for x, wanted in cases:
            assert op(x).stride() == wanted, (x.shape, x.stride())


def test_write_through_a_flattened_result_lands(backend):
    x, mask = torch.randn(2, 6, 4, requires_grad=True).transpose(1, 2), torch.rand(4, 6) > 0.5
    out = safe_ops.masked_fill(x, mask, 0)
    out.flatten(1)[:, 0] = 7
    assert out[:, 0, 0].tolist() == [7, 7]
