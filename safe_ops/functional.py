"""The ops, as functions. Each saves at most one bit per element for backward."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F

from . import _autograd, _backends, _checks, _dropout, _pooling, _scatter, _stock
from ._formulas import (
    ADD_RELU,
    DROPOUT,
    HARDTANH,
    LEAKY_RELU,
    MASKED_FILL,
    RELU,
    RELU_DROPOUT,
    THRESHOLD,
)
from ._inplace import prepare_write
from ._routing import Route, is_capturing_graph, is_recording, route

__all__ = [
    "add_relu",
    "dropout",
    "hardtanh",
    "leaky_relu",
    "masked_zero",
    "relu",
    "relu6",
    "relu_dropout",
    "relu_max_pool2d",
    "scatter_onehot",
    "threshold",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _scripts_as_stock(function: _Function) -> _Function:
    stock = getattr(_stock, function.__name__)
    function.__prepare_scriptable__ = lambda: stock  # type: ignore[attr-defined]
    return function


def _native(
    input: Any, formula: int, a: Any, b: Any, inplace: Any, operand: Any = None
) -> Tensor | None:
    """The C++ node's result, or None for any call that is not plainly in order."""
    if is_dynamo_compiling():
        return None
    return _backends.try_activate(input, formula, a, b, inplace, operand)


def _route(op: str, input: Any, **others: Any) -> Route:
    for name, value in {"input": input, **others}.items():
        _checks.check_tensor(op, name, value)
    way = route(input, *others.values())
    if way is Route.EAGER:
        _backends.backend_for(input.device)
    return way


def _run(
    op: str,
    way: Route,
    input: Tensor,
    formula: int,
    a: float,
    b: float,
    inplace: bool,
    operand: Tensor | None = None,
) -> Tensor:
    out = _native(input, formula, a, b, inplace, operand)  # It may have only now been loaded.
    if out is not None:
        return out
    return _autograd.activate(op, way, input, formula, float(a), float(b), inplace, operand)


def _activation(
    stock: Callable[..., Tensor], formula: int, input: Tensor, inplace: bool, *constants: float
) -> Tensor:
    op = stock.__name__
    way = _route(op, input)
    if way is not Route.STOCK and _checks.are_plain_constants(input.dtype, *constants):
        if is_recording(input):
            a, b = (*constants, 0.0, 0.0)[:2]
            return _run(op, way, input, formula, a, b, bool(inplace))
        if inplace and way is Route.EAGER:
            prepare_write(op, input, recording=False)
    return stock(input, *constants, inplace)


@_scripts_as_stock
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """Apply ``max(input, 0)``, as :func:`torch.nn.functional.relu` does.

    Args:
        input: any tensor.
        inplace: overwrite ``input`` and return it.

    Saves one bit per element, so the result may be overwritten before backward.

    >>> x = torch.tensor([-1.0, 2.0], requires_grad=True)
    >>> y = relu(x)
    >>> y += 1
    >>> y.sum().backward()
    >>> x.grad
    tensor([0., 1.])
    """
    out = _native(input, RELU, 0.0, 0.0, inplace)
    return _activation(_stock.relu, RELU, input, inplace) if out is None else out


@_scripts_as_stock
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """Multiply the elements that are not positive by ``negative_slope``.

    Saves one bit per element. Unlike stock, it takes a negative slope in place.

    >>> leaky_relu(torch.tensor([-2.0, 3.0]), 0.5)
    tensor([-1.,  3.])
    """
    out = _native(input, LEAKY_RELU, negative_slope, 0.0, inplace)
    if out is not None:
        return out
    return _activation(_stock.leaky_relu, LEAKY_RELU, input, inplace, negative_slope)


@_scripts_as_stock
def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """Clamp to ``[min_val, max_val]``. Saves one bit per element.

    >>> hardtanh(torch.tensor([-2.0, 0.5, 3.0]))
    tensor([-1.0000,  0.5000,  1.0000])
    """
    if not isinstance(input, torch.fx.Proxy) and min_val > max_val:
        return _stock.hardtanh(input, min_val, max_val, inplace)  # For its error.
    out = _native(input, HARDTANH, min_val, max_val, inplace)
    if out is not None:
        return out
    return _activation(_stock.hardtanh, HARDTANH, input, inplace, min_val, max_val)


@_scripts_as_stock
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """Clamp to ``[0, 6]``. Saves one bit per element.

    >>> relu6(torch.tensor([-2.0, 3.0, 9.0]))
    tensor([0., 3., 6.])
    """
    _checks.check_tensor("relu6", "input", input)
    return hardtanh(input, 0.0, 6.0, inplace)


@_scripts_as_stock
def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """Replace the elements at or below ``threshold`` by ``value``.

    Saves one bit per element.

    >>> threshold(torch.tensor([0.5, 2.0]), 1.0, -9.0)
    tensor([-9.,  2.])
    """
    if route(input) is not Route.STOCK and _checks.are_plain_constants(input.dtype, threshold):
        threshold = _checks.compared_as_stock(input, threshold)
    out = _native(input, THRESHOLD, threshold, value, inplace)
    if out is not None:
        return out
    return _activation(_stock.threshold, THRESHOLD, input, inplace, threshold, value)


def _drop(
    op: str, formula: int, input: Tensor, p: float, training: bool, inplace: bool
) -> Tensor | None:
    way = _route(op, input)
    if way is Route.STOCK or not _dropout.is_covered(input, p, training):
        return None
    # Stock draws for what it is given, which after a relu is a fresh dense tensor.
    like = torch.empty_like(input) if formula == RELU_DROPOUT and input.is_cuda else input
    kept, scale = _dropout.draw(like, p, inplace)
    return _run(op, way, input, formula, scale, 0.0, bool(inplace), kept)


@_scripts_as_stock
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability ``p``, and scale the rest by ``1 / (1 - p)``.

    Draws the same random numbers as stock, and saves one bit per element.

    >>> dropout(torch.ones(1000), 0.5).unique()
    tensor([0., 2.])
    """
    out = _drop("dropout", DROPOUT, input, p, training, inplace)
    if out is not None:
        return out
    if inplace and training and p == 1 and route(input) is Route.EAGER:
        prepare_write("dropout", input, is_recording(input))
    return _stock.dropout(input, p, training, inplace)


@_scripts_as_stock
def relu_dropout(
    input: Tensor, p: float = 0.5, training: bool = True, *, inplace: bool = False
) -> Tensor:
    """Apply ``dropout(relu(input), p, training)`` in one pass. Saves one bit per element.

    An infinite gradient at a dropped element becomes 0, where stock gives NaN.

    >>> relu_dropout(torch.tensor([-1.0, 1.0]).repeat(500), 0.5).unique()
    tensor([0., 2.])
    """
    out = _drop("relu_dropout", RELU_DROPOUT, input, p, training, inplace)
    if out is not None:
        return out
    if route(input) is Route.STOCK or not 0 <= p <= 1:
        return _stock.relu_dropout(input, p, training, inplace)
    return dropout(relu(input, inplace), p, training, inplace)


@_scripts_as_stock
def masked_zero(input: Tensor, mask: Tensor, *, inplace: bool = False) -> Tensor:
    """Zero the elements where ``mask`` is True, as ``input.masked_fill(mask, 0)`` does.

    Args:
        input: any tensor.
        mask: a bool tensor that broadcasts with ``input``.
        inplace: overwrite ``input`` and return it.

    Saves one bit per element, so both the result and ``mask`` may be overwritten.

    >>> masked_zero(torch.tensor([1.0, 2.0]), torch.tensor([True, False]))
    tensor([0., 2.])
    """
    out = _native(input, MASKED_FILL, 0.0, 0.0, inplace, mask)
    if out is not None:
        return out
    op = "masked_zero"
    way = _route(op, input, mask=mask)
    if _checks.can_inspect(input, mask):
        if mask.dtype != torch.bool:
            raise TypeError(f"{op}: mask must be bool, not {mask.dtype}. Pass mask != 0.")
        _checks.check_device(op, "mask", mask, input)
        shape = _checks.broadcast_shape(op, "mask", input, mask, inplace)
    if way is Route.STOCK:
        return _stock.masked_zero(input, mask, inplace)
    wide = input if list(input.shape) == shape else input.expand(shape)
    return _run(op, way, wide, MASKED_FILL, 0.0, 0.0, bool(inplace), mask)


@_scripts_as_stock
def add_relu(input: Tensor, other: Tensor, *, inplace: bool = False) -> Tensor:
    """Apply ``relu(input + other)`` in one pass. Saves one bit per element.

    Args:
        input: any tensor.
        other: a tensor that broadcasts with ``input``.
        inplace: overwrite ``input`` and return it.

    >>> add_relu(torch.tensor([-3.0, 1.0]), torch.tensor(2.0))
    tensor([0., 3.])
    """
    out = _native(input, ADD_RELU, 0.0, 0.0, inplace, other)
    if out is not None:
        return out
    op = "add_relu"
    way = _route(op, input, other=other)
    if _checks.can_inspect(input, other) and not (other.dim() == 0 and other.is_cpu):
        _checks.check_device(op, "other", other, input)
    if way is Route.STOCK:
        if not inplace:  # The sum may be ordinary, as when input holds integers.
            return relu(input + other)
        return _stock.add_relu(input, other, inplace)
    shape = _checks.broadcast_shape(op, "other", input, other, inplace)
    if (other.dtype, other.device) != (input.dtype, input.device) or shape != list(input.shape):
        # Leave type promotion, and the layout of a widened input, to stock's sum.
        if inplace and way is Route.EAGER:
            prepare_write(op, input, is_recording(input, other))
        return relu(input.add_(other) if inplace else input + other, inplace=True)
    return _run(op, way, input, ADD_RELU, 0.0, 0.0, bool(inplace), other)


@_scripts_as_stock
def scatter_onehot(
    input: Tensor,
    dim: int = -1,
    index: Tensor | None = None,
    *,
    hard: bool = False,
    inplace: bool = False,
) -> Tensor:
    """Set the largest element along ``dim`` to 1. The others keep their values.

    Args:
        input: any tensor.
        dim: the dimension along which one element wins.
        index: the winners, instead of the argmax, with or without ``dim`` kept.
        hard: zero the others, for a true one-hot, and pass the gradient straight through.
        inplace: overwrite ``input`` and return it.

    Saves a bitmask or a narrow index, whichever is smaller, and nothing if ``hard``.

    >>> scatter_onehot(torch.tensor([0.25, 0.75]))
    tensor([0.2500, 1.0000])
    >>> scatter_onehot(torch.tensor([0.25, 0.75]), hard=True)
    tensor([0., 1.])
    """
    op = "scatter_onehot"
    given = {} if index is None else {"index": index}
    way = _route(op, input, **given)
    if _checks.can_inspect(input, *given.values()):
        dim = _checks.checked_dim(op, input, dim)
        if index is not None:
            index = _checks.checked_index(op, way, input, dim, index)
    if way is not Route.STOCK:
        return _scatter.scatter_onehot(way, input, dim, index, bool(hard), bool(inplace))
    if hard and not is_capturing_graph(input, index) and not is_dynamo_compiling():
        values = _stock.scatter_onehot(input.detach(), dim, index, hard)
        return _scatter.straight_through(input, values, inplace)
    return _stock.scatter_onehot(input, dim, index, hard, inplace)


@_scripts_as_stock
def relu_max_pool2d(
    input: Tensor,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Apply ``max_pool2d(relu(input), ...)`` in one pass, with stock's options.

    Saves each winner's place within its window: four bits for 2x2 and 3x3 windows.

    >>> relu_max_pool2d(torch.tensor([[[-1.0, -2.0, 3.0, 1.0]]]), (1, 2))
    tensor([[[0., 3.]]])
    """
    _checks.check_tensor("relu_max_pool2d", "input", input)
    options: Any = kernel_size, stride, padding, dilation, ceil_mode
    out = None if return_indices else _pooling.try_max_pool2d(input, *options, relu=True)
    if out is not None:
        return out
    return F.max_pool2d(relu(input), *options, return_indices)  # type: ignore[call-overload]
