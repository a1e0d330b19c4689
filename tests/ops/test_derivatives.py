import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck

import safe_ops

from ..harness import assert_same, values
from ..table import each_op, stock_of


@each_op(without=["hard"])  # A straight-through gradient is not the function's own.
@pytest.mark.parametrize("inplace", [False, True])
def test_gradcheck_and_gradgradcheck(backend, op, inplace):
    x = torch.randn(2, 9, dtype=torch.float64, requires_grad=True)
    operands = [t.requires_grad_(t.is_floating_point()) for t in op.operands(x)]

    def function(x, *operands):
        return op(x.clone(), *operands, inplace=inplace).sin()

    checks = {"fast_mode": True, "check_batched_grad": True}
    # Forward-mode AD takes the stock op, which refuses a negative slope in place.
    forward = "dropout" not in op.name and not (inplace and "negative" in op.name)
    assert gradcheck(function, (x, *operands), check_forward_ad=forward, **checks)
    assert gradgradcheck(function, (x, *operands), **checks)


@each_op()
def test_fourth_derivative(backend, op):
    x = values(3, 9, dtype=torch.float64, edges=False).requires_grad_()
    operands = op.operands(x)
    results = []
    for y in (op(x.sin(), *operands), op.stock(x.sin(), *operands)):
        y = y**3
        for _ in range(4):
            (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        results.append(y)
    torch.testing.assert_close(*results)


@each_op()
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("batched", [False, True])
def test_gradient_penalty_reaches_the_parameters_that_it_does_in_stock(
    backend, op, inplace, batched
):
    first, last = nn.Linear(5, 9), nn.Linear(9, 1)
    x = torch.randn(4, 5, requires_grad=True)
    operands = op.operands(first(x))
    results = []
    for function in (op, lambda *a, **k: stock_of(op, *a, **k)):
        score = last(function(first(x), *operands, inplace=inplace)).sum()
        seed = torch.ones(2) if batched else None
        (slope,) = torch.autograd.grad(score, x, seed, create_graph=True, is_grads_batched=batched)
        parameters = [*first.parameters(), *last.parameters()]
        results.append(torch.autograd.grad(slope.square().sum(), parameters, allow_unused=True))
    assert [g is None for g in results[0]] == [g is None for g in results[1]]
    torch.testing.assert_close(*results)


def test_second_derivative_of_relu_is_zeros_not_none(backend):
    x = torch.randn(5, requires_grad=True)
    (first,) = torch.autograd.grad(safe_ops.relu(x).sum(), x, create_graph=True)
    assert_same(torch.autograd.grad(first.sum(), x)[0], torch.zeros(5))


def test_backward_leaves_a_gradient_that_others_can_see(backend):
    x = torch.randn(100, requires_grad=True)
    given, hooked = torch.ones(100), []
    safe_ops.relu(x).backward(given)
    y = safe_ops.relu(x)
    y.register_hook(lambda grad: hooked.append(grad.detach()))
    (y * 1).sum().backward()
    y = safe_ops.relu(x)
    captured, _ = torch.autograd.grad((y * 1).sum(), (y, x))
    for grad in (given, hooked[0], captured):
        assert_same(grad, torch.ones(100))
    # An addition hands one gradient to both of its inputs.
    (both,) = torch.autograd.grad(((safe_ops.relu(x) + safe_ops.relu(-x)) * 1).sum(), x)
    assert_same(both, x.detach().sign())


def test_mask_is_released_by_backward(backend):
    y = safe_ops.relu(torch.randn(5, requires_grad=True)).sum()
    y.backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()
