"""Runs an op: try the C++ node, else route once, then run."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import autograd, compiled, node
from .inplace import prepare_write
from .routing import Route, route_activation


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
