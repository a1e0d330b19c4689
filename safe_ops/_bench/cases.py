"""Each op beside what a user would write with stock's ops."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import functional as ours
from .._ops import stock

Op = Callable[..., Tensor]


class Case(NamedTuple):
    """Each function takes the input and its operands."""

    stock: Op
    ours: Op
    operands: Callable[[Tensor], list[Tensor]] = lambda x: []
    oracle: Op | None = None  # Where the usual spelling leaves ties open.
    is_exact: bool = True
    rereads_input: bool = False  # In backward.


def _like_stock(name: str, *constants: float) -> Case:
    theirs, mine = getattr(F, name), getattr(ours, name)
    if not constants:
        return Case(theirs, mine)
    return Case(lambda x: theirs(x, *constants), lambda x: mine(x, *constants))


def _flags(x: Tensor) -> list[Tensor]:
    return [torch.rand_like(x) < 0.5]


def top_k(k: int, dim: int = -1) -> Case:
    def eager(x: Tensor) -> Tensor:
        return x.scatter(dim, x.argmax(dim, keepdim=True) if k == 1 else x.topk(k, dim).indices, 1)

    mine, oracle = (functools.partial(m.scatter_onehot, dim=dim, k=k) for m in (ours, stock))
    return Case(eager, mine, oracle=oracle)


def batch_norm(activation: str) -> Case:
    def parameters(x: Tensor) -> list[Tensor]:
        wide = torch.promote_types(x.dtype, torch.float32)
        return [x.new_ones(x.size(1), dtype=wide, requires_grad=number > 1) for number in range(4)]

    options: Any = {"training": True, "activation": activation}
    theirs, mine = (functools.partial(m.batch_norm_act, **options) for m in (stock, ours))
    return Case(theirs, mine, parameters, is_exact=False, rereads_input=True)


def group_norm(activation: str) -> Case:
    def on(home: Any) -> Op:
        return lambda x, *affine: home.group_norm_act(
            x, math.gcd(x.size(1), 32), *affine, activation=activation
        )

    def parameters(x: Tensor) -> list[Tensor]:
        return [x.new_ones(x.size(1), requires_grad=True) for _ in range(2)]

    return Case(on(stock), on(ours), parameters, is_exact=False, rereads_input=True)


CASES = {
    "relu": _like_stock("relu"),
    "leaky_relu": _like_stock("leaky_relu"),
    "relu6": _like_stock("relu6"),
    "hardtanh": _like_stock("hardtanh"),
    "threshold": _like_stock("threshold", 0.1, 2.0),
    "dropout": _like_stock("dropout"),
    "masked_fill": Case(
        lambda x, mask: x.masked_fill(mask, -torch.inf),
        lambda x, mask: ours.masked_fill(x, mask, -torch.inf),
        _flags,
    ),
    "masked_zero": Case(lambda x, mask: x.masked_fill(mask, 0), ours.masked_zero, _flags),
    "scatter_onehot": top_k(1),
    "scatter_onehot_top2": top_k(2),
    "add_relu": Case(
        lambda x, other: (x + other).relu_(),
        ours.add_relu,
        lambda x: [torch.randn_like(x, requires_grad=True)],
    ),
    "relu_dropout": Case(lambda x: F.dropout(F.relu(x), 0.1), lambda x: ours.relu_dropout(x, 0.1)),
    "relu_max_pool2d": Case(
        lambda x: F.max_pool2d(F.relu(x), 2), lambda x: ours.relu_max_pool2d(x, 2)
    ),
    "batch_norm_act": batch_norm("relu"),
    "group_norm_act": group_norm("silu"),
}
