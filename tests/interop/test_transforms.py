import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close

import safe_ops

from ..table import each_op
from .networks import images, loss_of


def _dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "grad": lambda f, x: func.grad(lambda t: f(t).square().sum())(x),
    "vmap": lambda f, x: func.vmap(f)(torch.stack([x, -x])),
    "per_sample_grad": lambda f, x: func.vmap(func.grad(lambda t: f(t).sum()))(
        torch.stack([x, -x])
    ),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),)),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "hessian": lambda f, x: func.hessian(lambda t: f(t).sin().sum())(x),
    "forward_ad": _dual,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_network_under_a_transform(pair, name):
    assert_close(*pair(lambda model: TRANSFORMS[name](model, images(1, 4)), overwrite=False))


@each_op(without=["dropout"])
def test_every_op_under_every_transform(op):
    x = torch.randn(2, 9)
    operands = op.operands(x)
    for transform in TRANSFORMS.values():
        assert_close(*(transform(lambda t, f=f: f(t, *operands), x) for f in (op, op.stock)))


def test_straight_through_gradient_passes_an_infinite_logit():
    x = torch.tensor([-torch.inf, 1.0])
    value, slope = func.jvp(lambda t: safe_ops.scatter_onehot(t, hard=True), (x,), (torch.ones(2),))
    assert (value.tolist(), slope.tolist()) == ([0, 1], [1, 1])


def _vmapped_backward(function, x):
    out = function(x.requires_grad_())
    seeds = torch.randn(3, *out.shape)
    return func.vmap(lambda seed: torch.autograd.grad(out, x, seed, retain_graph=True))(seeds)


def _dual_gradient(function, x):
    out = function(x.requires_grad_())
    return _dual(lambda seed: torch.autograd.grad(out, x, seed)[0], torch.randn_like(out))


@pytest.mark.parametrize(
    "derive",
    [
        lambda f, x: jacobian(f, x, vectorize=True),
        lambda f, x: hessian(lambda t: f(t).sin().sum(), x, vectorize=True),
        _vmapped_backward,
        _dual_gradient,
    ],
    ids=["jacobian", "hessian", "vmapped_backward", "dual_gradient"],
)
def test_gradient_may_be_batched_or_dual_when_the_input_was_not(pair, derive):
    assert_close(*pair(lambda model: derive(model, images(1, 6))))


def test_gradient_penalty(pair):
    def penalty(model):
        x = images().requires_grad_()
        (slope,) = torch.autograd.grad(loss_of(model, model(x)), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(model.conv.parameters()))

    assert_close(*pair(penalty))


def test_compiled_transform_takes_the_stock_op():
    x = torch.randn(9)
    gradient = func.grad(lambda t: safe_ops.relu(t).sum())
    assert_close(torch.compile(gradient, backend="aot_eager", fullgraph=True)(x), (x > 0).float())
