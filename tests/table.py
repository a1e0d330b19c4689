"""One row for each op: ours, stock's, and how to make its other argument."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

import safe_ops

from .harness import reseed, values


@dataclass(frozen=True)
class Op:
    name: str
    ours: Callable  # (x, *operands, inplace)
    stock: Callable  # (x, *operands)
    operands: Callable = lambda x: ()
    # Stock's own loops on the CPU disagree on the gradient at a NaN input.
    undefined_at_nan: bool = False
    # One bit cannot tell a dropped element from a blocked one.
    zeroes_dropped: bool = False
    # The name of its torch.nn class, and that class's arguments.
    module: tuple = ()

    def __call__(self, x, *operands, inplace=False):
        return self.ours(x, *operands, inplace=inplace)


_CLASSES = {name.lower(): name for name in torch.nn.modules.__all__}


def _unary(name, *constants, label="", **traits):
    ours, stock = getattr(safe_ops, name), getattr(F, name)
    return Op(
        name + label,
        lambda x, inplace: ours(x, *constants, inplace=inplace),
        lambda x: stock(x, *constants),
        module=(_CLASSES[name.replace("_", "")], constants),
        **traits,
    )


def _seeded(function):
    def call(*args, **kwargs):
        if not torch.compiler.is_compiling():
            reseed(7)
        return function(*args, **kwargs)

    return call


def _flags(shape, like):
    return (torch.rand(shape, device=like.device) < 0.4,)


def _addend(shape, like):
    return (values(*shape, dtype=like.dtype, edges=False).to(like.device),)


def _scatter(x, index=None, dim=-1):
    return x.scatter(dim, x.argmax(dim, keepdim=True) if index is None else index, 1)


def _hard(x):
    out = x.clone(memory_format=torch.contiguous_format)
    out.detach().copy_(torch.zeros_like(x).scatter(-1, x.argmax(-1, keepdim=True), 1))
    return out


def _k(x):
    """A tracer's sizes cannot be compared."""
    is_traced = not isinstance(x, torch.Tensor) or torch.jit.is_tracing()
    return 2 if is_traced or (x.dim() and x.size(-1) > 1) else 1


def _top(x):
    ranked = x.argsort(dim=-1, descending=True, stable=True)
    return ranked[..., : _k(x)] if x.dim() else ranked


def _index(x, length=1):
    if not x.dim():
        return (torch.tensor(0, device=x.device),)
    return (torch.randint(x.size(-1), (*x.shape[:-1], length), device=x.device),)


def _masked_fill(x, mask):
    return x.masked_fill(mask, 0)


def _add_relu(x, other):
    return torch.relu(x + other)


OPS = [
    _unary("relu"),
    _unary("leaky_relu", 0.1),
    _unary("leaky_relu", 0.0, label="_flat"),
    _unary("leaky_relu", -0.7, label="_negative"),
    _unary("relu6", undefined_at_nan=True),
    _unary("hardtanh", -1.0, 0.3, undefined_at_nan=True),
    _unary("threshold", 0.3, 2.1),
    Op("masked_zero", safe_ops.masked_zero, _masked_fill, lambda x: _flags(x.shape, x)),
    Op(
        "masked_zero_broadcast",
        safe_ops.masked_zero,
        _masked_fill,
        lambda x: _flags(x.shape[-1:], x),
    ),
    Op(
        "masked_fill",
        lambda x, mask, inplace: safe_ops.masked_fill(x, mask, -2.5, inplace=inplace),
        lambda x, mask: x.masked_fill(mask, -2.5),
        lambda x: _flags([*x.shape[:-1], 1][: x.dim()], x),
    ),
    Op(
        "scatter_onehot_top",
        lambda x, inplace: safe_ops.scatter_onehot(x, k=_k(x), inplace=inplace),
        lambda x: _scatter(x, _top(x)),
    ),
    Op(
        "scatter_onehot_index_of_three",
        lambda x, index, inplace: safe_ops.scatter_onehot(x, -1, index, inplace=inplace),
        _scatter,
        lambda x: _index(x, 3),
    ),
    Op("scatter_onehot", safe_ops.scatter_onehot, _scatter),
    Op(
        "scatter_onehot_first_dim",
        lambda x, inplace: safe_ops.scatter_onehot(x, 0, inplace=inplace),
        lambda x: _scatter(x, dim=0),
    ),
    Op(
        "scatter_onehot_index",
        lambda x, index, inplace: safe_ops.scatter_onehot(x, -1, index, inplace=inplace),
        _scatter,
        _index,
    ),
    Op(
        "scatter_onehot_hard",
        lambda x, inplace: safe_ops.scatter_onehot(x, hard=True, inplace=inplace),
        _hard,
    ),
    Op("add_relu", safe_ops.add_relu, _add_relu, lambda x: _addend(x.shape, x)),
    Op("add_relu_row", safe_ops.add_relu, _add_relu, lambda x: _addend(x.shape[-1:], x)),
    Op(
        "add_relu_column",
        safe_ops.add_relu,
        _add_relu,
        lambda x: _addend([*x.shape[:-1], 1][: x.dim()], x),
    ),
    Op(
        "dropout",
        _seeded(lambda x, inplace: safe_ops.dropout(x, 0.3, inplace=inplace)),
        _seeded(lambda x, inplace=False: F.dropout(x, 0.3, inplace=inplace)),
        module=("Dropout", (0.4,)),
    ),
    Op(
        "relu_dropout",
        _seeded(lambda x, inplace: safe_ops.relu_dropout(x, 0.3, inplace=inplace)),
        _seeded(lambda x, inplace=False: F.dropout(x.relu().clone(), 0.3, inplace=inplace)),
        zeroes_dropped=True,
    ),
]


def each_op(*, without=()):
    chosen = [op for op in OPS if not any(word in op.name for word in without)]
    return pytest.mark.parametrize("op", chosen, ids=lambda op: op.name)


def stock_of(op, x, *operands, inplace=False):
    """Stock's result. On a GPU its dropout draws other numbers in place than out of it."""
    if "dropout" in op.name and inplace:
        return op.stock(x.clone(), inplace=True)
    return op.stock(x, *operands)
