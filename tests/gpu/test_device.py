"""What only a GPU can show. Nothing stands in for one: make gpu-check runs these."""

import pytest
import torch
import torch.nn.functional as F

import safe_ops

from ..harness import DEVICE, assert_same, use_backend
from ..table import each_op
from .streams import busy_side_stream, capture

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def value_and_gradient(function, x, *operands):
    out = function(x, *operands)
    return out.detach(), torch.autograd.grad(out, x, x.detach()[tuple(map(slice, out.shape))])[0]


@each_op()
def test_side_stream(backend, op):
    source = torch.randn(8, 1031)
    operands = op.operands(source)
    wanted = value_and_gradient(op.stock, (source * 2).requires_grad_(), *operands)
    value_and_gradient(op, source.clone().requires_grad_(), *operands)  # Compiling would wait.
    with busy_side_stream():
        got = value_and_gradient(op, (source * 2).requires_grad_(), *operands)
    assert_same(got, wanted)


def check_replay(ours, stock, x, *operands):
    replay = capture(lambda: value_and_gradient(ours, x.detach().requires_grad_(), *operands))
    for _ in range(2):
        x.normal_()
        assert_same(replay(), value_and_gradient(stock, x.detach().requires_grad_(), *operands))


@each_op(without=["dropout"])
def test_graph_capture_and_replay(backend, op):
    x = torch.randn(8, 1031)
    check_replay(op, op.stock, x, *op.operands(x))


def test_graph_capture_of_pooling_and_of_the_patch(backend):
    x = torch.randn(2, 3, 8, 8)
    check_replay(lambda t: safe_ops.relu_max_pool2d(t, 2), lambda t: F.max_pool2d(t.relu(), 2), x)
    with safe_ops.patch():
        check_replay(lambda t: t.relu().mul_(2), lambda t: t.clamp(min=0) * 2, x)


def test_replayed_dropout_draws_afresh(backend):
    x = torch.ones(1000)
    replay = capture(lambda: value_and_gradient(safe_ops.dropout, x.detach().requires_grad_()))
    first = replay()[0].clone()
    out, grad = replay()
    assert_same(out, grad)
    assert not torch.equal(out, first)


@pytest.mark.parametrize("guard_backend", ["", "torch"])
def test_protect_copies_ahead_of_a_write_on_another_stream(backend, guard_backend):
    use_backend(guard_backend)
    x = torch.zeros(2**16, requires_grad=True)
    with safe_ops.protect():
        y = x.exp()
    with busy_side_stream():
        y.detach().add_(1)
    assert_same(torch.autograd.grad(y.sum(), x)[0], torch.ones_like(x))
