"""Runs an op: try the C++ node, else route once, then run."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import autograd, checks, compiled, node, pooling
from .inplace import prepare_write
from .routing import Route, route, route_activation


def try_node(formula: str, input: Any, inplace: Any, operand: Any, *constants: Any) -> Any:
    """The C++ node's result, or None for any call that is not plainly in order."""
    if is_dynamo_compiling():
        return None
    if inplace:
        node.before_write(input)
    return node.ops.activate(formula, input, inplace, operand, *constants)


def try_activation(formula: str, input: Tensor, inplace: bool, *constants: Any) -> Tensor | None:
    """The result of an activation, or None where the stock op should run."""
    if not is_dynamo_compiling():  # This spells try_node out, to save the hottest path a call.
        if inplace and node.ops.may_be_saved(input):
            node.before_write(input)
        out = node.ops.activate(formula, input, inplace, None, *constants)
        if out is None:
            out = autograd.try_dense(formula, input, inplace, *constants)
        if out is not None:
            return out
    way = route_activation(formula, input, *constants)
    if way is Route.EAGER:
        return autograd.run(formula, formula, input, inplace, None, *constants)
    if way is Route.COMPILED:
        return compiled.run_activation(formula, input, inplace, *constants)
    if way is Route.UNRECORDED and inplace:
        prepare_write(formula, input, recording=False)
    return None


def try_scatter(input: Any, dim: Any, index: Any, hard: Any, inplace: Any, k: Any) -> Any:
    if is_dynamo_compiling():
        return None
    if inplace:
        node.before_write(input)
    return node.ops.scatter(input, dim, index, hard, inplace, k)


def run_dropout(op: str, input: Tensor, inplace: bool, kept: Tensor, *scales: float) -> Tensor:
    """Run an eager call, whose operand could only be drawn once it was routed."""
    out = try_node(op, input, inplace, kept, *scales)
    return autograd.run(op, op, input, inplace, kept, *scales) if out is None else out


def is_served(input: Any) -> bool:
    """Whether this is plainly an eager call on a tensor that the native kernels take."""
    return not is_dynamo_compiling() and node.ops.serves(input) is not None


def _is_one_cpu_plane(input: Any) -> bool:
    """Stock pools that on one thread. We might use several, which hangs in a forked child."""
    return checks.can_inspect(input) and input.is_cpu and input.shape[:-2].numel() == 1


def try_max_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
    *,
    relu: bool = False,
) -> Tensor | None:
    """The pooled input, or None where the stock op should run."""
    if is_dynamo_compiling():  # It plans memory itself, and stock does not save the output.
        return None
    if not relu and _is_one_cpu_plane(input):
        return None
    out = node.ops.max_pool(input, kernel_size, stride, padding, dilation, ceil_mode, relu)
    if out is not None:
        return out
    return pooling.run(input, (kernel_size, stride, padding, dilation), ceil_mode, relu)


def try_max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
) -> Tensor | None:
    if route(input) is not Route.EAGER or input.dim() not in (2, 3):
        return None
    options = []
    for value, across in (
        (kernel_size, 1),
        (kernel_size if pooling.is_omitted(stride) else stride, 1),
        (padding, 0),
        (dilation, 1),
    ):
        options.append([across, *value] if isinstance(value, list | tuple) else [across, value])
    if any(len(pair) != 2 for pair in options):
        return None
    kernel_size, stride, padding, dilation = options
    out = try_max_pool2d(input.unsqueeze(-2), kernel_size, stride, padding, dilation, ceil_mode)
    return None if out is None else out.squeeze(-2)
