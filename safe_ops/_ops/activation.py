"""Runs a formula: try the C++ node, else route once, then run."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import autograd, node
from .inplace import prepare_write
from .routing import Route, route_activation


def try_node(formula: str, input: Any, inplace: Any, operand: Any, *constants: Any) -> Any:
    """The C++ node's result, or None for any call that is not plainly in order."""
    if is_dynamo_compiling():
        return None
    return node.attempt(formula, input, inplace, operand, *constants)


def try_activation(formula: str, input: Tensor, inplace: bool, *constants: Any) -> Tensor | None:
    """The result of an activation, or None where the stock op should run."""
    # This spells try_node out, to spare the hottest path a call.
    out = None if is_dynamo_compiling() else node.attempt(formula, input, inplace, None, *constants)
    if out is not None:
        return out
    way = route_activation(formula, input, *constants)
    if way is Route.EAGER or way is Route.COMPILED:
        return autograd.run(formula, way, formula, input, inplace, None, *constants)
    if way is Route.UNRECORDED and inplace:
        prepare_write(formula, input, recording=False)
    return None


def run_routed(
    op: str, way: Route, formula: str, input: Tensor, inplace: bool, operand: Any, *constants: float
) -> Tensor:
    """Run a call whose operand or constants could only be made once it was routed."""
    out = try_node(formula, input, inplace, operand, *constants)
    if out is not None:
        return out
    return autograd.run(op, way, formula, input, inplace, operand, *constants)
