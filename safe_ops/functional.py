"""The ops, as functions. None saves its output, which may therefore be overwritten."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._autograd import readers
from ._kernels import activations
from ._ops import autograd, checks, compiled, constants, draws, fx, node, norm, scatter, stock
from ._ops.attempts import is_served, run_dropout, try_activation, try_node, try_scatter
from ._ops.fill import fill
from ._ops.inplace import prepare_write
from ._ops.pooling import try_max_pool2d
from ._ops.routing import Route, is_capturing_graph, is_recording, route_call
from ._torch import stock as original

__all__ = [
    "add_relu",
    "batch_norm_act",
    "dropout",
    "group_norm_act",
    "hardtanh",
    "leaky_relu",
    "masked_fill",
    "masked_zero",
    "relu",
    "relu6",
    "relu_dropout",
    "relu_max_pool2d",
    "scatter_onehot",
    "threshold",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _scripts_as(form: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Have TorchScript compile this stock form in the function's place."""

    def mark(function: _Function) -> _Function:
        function.__prepare_scriptable__ = lambda: form  # type: ignore[attr-defined]
        return function

    return mark


@_scripts_as(original.functional_relu)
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
    out = try_activation("relu", input, inplace)
    return original.relu(input, inplace) if out is None else out


@_scripts_as(original.leaky_relu)
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """Multiply the elements that are not positive by ``negative_slope``.

    Saves one bit per element. Unlike stock, it takes a negative slope in place.

    >>> leaky_relu(torch.tensor([-2.0, 3.0]), 0.5)
    tensor([-1.,  3.])
    """
    out = try_activation("leaky_relu", input, inplace, negative_slope)
    return original.leaky_relu(input, negative_slope, inplace) if out is None else out


@_scripts_as(original.hardtanh)
def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """Clamp to ``[min_val, max_val]``. Saves one bit per element.

    >>> hardtanh(torch.tensor([-2.0, 0.5, 3.0]))
    tensor([-1.0000,  0.5000,  1.0000])
    """
    if not isinstance(input, torch.fx.Proxy) and min_val > max_val:
        return original.hardtanh(input, min_val, max_val, inplace)  # For its error.
    out = try_activation("hardtanh", input, inplace, min_val, max_val)
    return original.hardtanh(input, min_val, max_val, inplace) if out is None else out


@_scripts_as(original.relu6)
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """Clamp to ``[0, 6]``. Saves one bit per element.

    >>> relu6(torch.tensor([-2.0, 3.0, 9.0]))
    tensor([0., 3., 6.])
    """
    out = try_node("hardtanh", input, inplace, None, 0.0, 6.0)
    if out is not None:
        return out
    checks.check_tensor("relu6", "input", input)
    return hardtanh(input, 0.0, 6.0, inplace)


@_scripts_as(original.threshold)
def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """Replace the elements at or below ``threshold`` by ``value``.

    Saves one bit per element.

    >>> threshold(torch.tensor([0.5, 2.0]), 1.0, -9.0)
    tensor([-9.,  2.])
    """
    compared = constants.compared_as_stock(input, threshold)
    out = try_activation("threshold", input, inplace, compared, value)
    return original.threshold(input, threshold, value, inplace) if out is None else out


@_scripts_as(original.dropout)
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability ``p``, and scale the rest by ``1 / (1 - p)``.

    Draws the same random numbers as stock, and saves one bit per element.

    >>> dropout(torch.ones(1000), 0.5).unique()
    tensor([0., 2.])
    """
    way, p = Route.EAGER if is_served(input) else route_call("dropout", input), constants.plain(p)
    if way is Route.EAGER and draws.is_covered(input, p, training):
        out = node.ops.native_dropout(input, p) if input.is_cuda and not inplace else None
        if out is not None:
            return out
        return run_dropout("dropout", input, inplace, *draws.draw(input, p, inplace))
    if way is Route.COMPILED and inplace and training:
        compiled.before_write_(input)
    if way is Route.EAGER and inplace and training and p == 1:
        prepare_write("dropout", input, is_recording(input))
    return original.dropout(input, p, training, inplace)


@_scripts_as(stock.relu_dropout)
def relu_dropout(
    input: Tensor, p: float = 0.5, training: bool = True, *, inplace: bool = False
) -> Tensor:
    """Apply ``dropout(relu(input), p, training)`` in one pass. Saves one bit per element.

    An infinite gradient at a dropped element becomes 0, where stock gives NaN.

    >>> relu_dropout(torch.tensor([-1.0, 1.0]).repeat(500), 0.5).unique()
    tensor([0., 2.])
    """
    op = "relu_dropout"
    way, p = Route.EAGER if is_served(input) else route_call(op, input), constants.plain(p)
    if way is Route.STOCK or not 0 <= p <= 1:
        return stock.relu_dropout(input, p, training, inplace)
    if way is Route.COMPILED or not draws.is_covered(input, p, training):
        return dropout(relu(input, inplace), p, training, inplace)
    # Stock draws for what it is given, which after a relu is a fresh dense tensor.
    like = torch.empty_like(input) if input.is_cuda else input
    return run_dropout(op, input, inplace, *draws.draw(like, p, inplace))


@_scripts_as(stock.masked_fill)
def masked_fill(input: Tensor, mask: Tensor, value: float, *, inplace: bool = False) -> Tensor:
    """Put ``value`` where ``mask`` is True, as ``input.masked_fill(mask, value)`` does.

    Args:
        input: any tensor.
        mask: a bool tensor that broadcasts with ``input``.
        value: a number, such as ``-torch.inf``.
        inplace: overwrite ``input`` and return it.

    Saves one bit for each element of ``mask``. Both it and the result may be overwritten.

    >>> masked_fill(torch.tensor([1.0, 2.0]), torch.tensor([True, False]), -torch.inf)
    tensor([-inf, 2.])
    """
    out = try_node("masked_fill", input, inplace, mask, value)
    return fill("masked_fill", input, mask, constants.plain(value), inplace) if out is None else out


@_scripts_as(stock.masked_zero)
def masked_zero(input: Tensor, mask: Tensor, *, inplace: bool = False) -> Tensor:
    """Zero the elements where ``mask`` is True. See :func:`masked_fill`.

    >>> masked_zero(torch.tensor([1.0, 2.0]), torch.tensor([True, False]))
    tensor([0., 2.])
    """
    out = try_node("masked_fill", input, inplace, mask)
    return fill("masked_zero", input, mask, 0, inplace) if out is None else out


@_scripts_as(stock.add_relu)
def add_relu(input: Tensor, other: Tensor, *, inplace: bool = False) -> Tensor:
    """Apply ``relu(input + other)`` in one pass. Saves one bit per element.

    Args:
        input: any tensor.
        other: a tensor that broadcasts with ``input``.
        inplace: overwrite ``input`` and return it.

    >>> add_relu(torch.tensor([-3.0, 1.0]), torch.tensor(2.0))
    tensor([0., 3.])
    """
    out = try_node("add_relu", input, inplace, other)
    if out is not None:
        return out
    op = "add_relu"
    way = route_call(op, input, other=other)
    if checks.can_inspect(input, other) and not (other.dim() == 0 and other.is_cpu):
        checks.check_device(op, "other", other, input)
    if way is Route.STOCK:
        if not inplace:  # The sum may be ordinary, as when input holds integers.
            return relu(input + other)
        return stock.add_relu(input, other, inplace)
    shape = checks.broadcast_shape(op, "other", input, other, inplace)
    if way is Route.COMPILED:
        return compiled.run(lambda: stock.add_relu(input, other, inplace), input, inplace)
    if (other.dtype, other.device) != (input.dtype, input.device) or shape != list(input.shape):
        # Leave type promotion, and the layout of a widened input, to stock's sum.
        if not inplace:
            return relu(input + other)
        out = relu(input.clone().add_(other), inplace=True)  # Only the last step may write.
        prepare_write(op, input, is_recording(input, other))
        return readers.watch(input.copy_(out), input, is_input=False)
    return autograd.run(op, op, input, inplace, other)


@_scripts_as(stock.scatter_onehot)
def scatter_onehot(
    input: Tensor,
    dim: int = -1,
    index: Tensor | None = None,
    *,
    k: int = 1,
    hard: bool = False,
    inplace: bool = False,
) -> Tensor:
    """Set the ``k`` largest elements along ``dim`` to 1. The others keep their values.

    Args:
        input: any tensor.
        dim: the dimension along which elements compete.
        index: the winners, instead of the largest. It has any length along ``dim``, or lacks it.
        k: how many win. Among equal values the lowest index does, and NaN is the largest.
        hard: zero the others, for a true one-hot, and pass the gradient straight through.
        inplace: overwrite ``input`` and return it.

    Saves a bitmask or a narrow index, whichever is smaller, and nothing if ``hard``.

    >>> scatter_onehot(torch.tensor([0.25, 0.75]))
    tensor([0.2500, 1.0000])
    >>> scatter_onehot(torch.tensor([0.25, 0.75]), hard=True)
    tensor([0., 1.])
    >>> scatter_onehot(torch.tensor([0.5, 0.1, 0.4]), k=2, hard=True)
    tensor([1., 0., 1.])
    """
    out = try_scatter(input, dim, index, hard, inplace, k)
    if out is not None:
        return out
    op = "scatter_onehot"
    given = {} if index is None else {"index": index}
    way = route_call(op, input, **given)
    k = checks.checked_k(op, k, has_index=isinstance(index, Tensor))
    if checks.can_inspect(input, *given.values()):
        dim = checks.checked_dim(op, input, dim, k)
        if index is not None:
            index = checks.checked_index(op, input, dim, index)
    if way is not Route.STOCK:
        return scatter.scatter_onehot(way, input, dim, index, k, bool(hard), bool(inplace))
    if index is not None and any(isinstance(t, torch.fx.Proxy) for t in (input, index)):
        # Unlike a test of index.dim(), a reshape can be traced.
        shape = input.shape[:dim] + (-1,) + input.shape[dim:][1:]  # noqa: RUF005
        winners = fx.or_if_none(index, lambda: stock.winners(input, dim, None, k))
        winners = torch.reshape(winners.long(), shape)
    elif k > 1 and torch.onnx.is_in_onnx_export():
        winners = input.topk(k, dim).indices  # ONNX has no stable sort, but its TopK is stable.
    else:
        winners = stock.winners(input, dim, index, k)
    if hard and not is_capturing_graph(input, index) and not is_dynamo_compiling():
        return scatter.straight_through(input, stock.onehot(input, dim, winners), inplace)
    if hard and torch.onnx.is_in_onnx_export():  # ONNX has no gradients, and no nextafter.
        values = stock.onehot(input, dim, winners)
        return input.copy_(values) if inplace else values
    return stock.scatter_at(input, dim, winners, hard, inplace)


@_scripts_as(stock.relu_max_pool2d)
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
    checks.check_tensor("relu_max_pool2d", "input", input)
    options: Any = kernel_size, stride, padding, dilation, ceil_mode
    out = None if return_indices else try_max_pool2d(input, *options, relu=True)
    if out is not None:
        return out
    return original.max_pool2d(relu(input), *options, return_indices)  # type: ignore[call-overload]


@_scripts_as(stock.batch_norm_act)
def batch_norm_act(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = "relu",
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
) -> Tensor:
    """Apply ``activation(batch_norm(input, ...) + residual)`` as one op.

    Args:
        activation: ``"relu"``, ``"relu6"``, ``"leaky_relu"``, ``"silu"``, ``"hardswish"``,
            ``"gelu"``, ``"gelu_tanh"``, ``"mish"`` or None.
        negative_slope: that of ``"leaky_relu"``.
        residual: a tensor that broadcasts with ``input``.

    The other arguments are those of :func:`torch.nn.functional.batch_norm`. It sums in another
    order than stock, so the last digits differ. It saves ``input`` and the statistics. With a
    residual, in eval mode or under saved-tensor hooks, it also saves one bit per element, or the
    input of a smooth activation.

    >>> batch_norm_act(torch.tensor([[1.0], [3.0]]), None, None, training=True)
    tensor([[0.0000],
            [1.0000]])
    """
    op = "batch_norm_act"
    checks.check_tensor(op, "input", input)
    norm.check_activation(op, activation, negative_slope)
    statistics = norm.Statistics(running_mean, running_var, training, momentum)
    chosen = activations.named(activation, constants.plain(negative_slope))
    return norm.batch_norm(input, statistics, weight, bias, eps, chosen, residual)


@_scripts_as(stock.group_norm_act)
def group_norm_act(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = "relu",
    negative_slope: float = 0.01,
) -> Tensor:
    """Apply ``activation(group_norm(input, ...))`` as one op.

    It takes ``activation`` and ``negative_slope`` as :func:`batch_norm_act` does, and the other
    arguments of :func:`torch.nn.functional.group_norm`. With a group for each channel, it is an
    instance norm. The last digits differ from stock's. It saves ``input`` and the statistics.

    >>> group_norm_act(torch.tensor([[[1.0, 3.0]]]), 1)
    tensor([[[0.0000, 1.0000]]])
    """
    op = "group_norm_act"
    checks.check_tensor(op, "input", input)
    norm.check_activation(op, activation, negative_slope)
    chosen = activations.named(activation, constants.plain(negative_slope))
    out = norm.try_group_norm(input, num_groups, weight, bias, eps, chosen)
    if out is None:
        return norm.activated(original.group_norm(input, num_groups, weight, bias, eps), chosen)
    return out
