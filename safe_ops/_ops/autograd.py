"""The autograd Function of every one-bit op. csrc/ops/activation.cpp is its C++ twin.

Forward saves a packed mask and nothing of the input or output. Backward applies that
mask to the gradient, which is linear and diagonal, and so its own backward.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch as internals
from .._autograd import readers
from .._autograd.functions import OwnFunction
from .._kernels import layout, operators, reference
from .._kernels.formulas import FORMULAS
from .inplace import prepare_write
from .routing import Route, is_recording, route

Anchors = Sequence[Tensor]


def anchors_of(*inputs: Tensor | None) -> Anchors:
    """Empty tensors that depend on the inputs, and keep none of their memory.

    In stock, an activation's gradient depends on its input, with derivative zero. A
    gradient penalty needs that edge to reach the biases that come before it.
    """
    return [
        torch.as_strided_copy(x, (0,), (1,)) for x in inputs if x is not None and x.requires_grad
    ]


def anchored(grad: Tensor, anchors: Anchors) -> Tensor:
    for anchor in anchors if torch.is_grad_enabled() else ():
        grad = grad - anchor.sum()  # Adding would turn -0.0 into 0.0.
    return grad


class Call(NamedTuple):
    """All that forward needs besides its inputs. In here the anchors are no inputs of the node."""

    formula: str
    a: float
    b: float
    inplace: bool
    anchors: Anchors
    given: tuple[Tensor, Tensor] | None = None  # For a backward map, the mask and its order.


class SafeMask(OwnFunction):
    @staticmethod
    def forward(ctx: Any, input: Tensor, operand: Tensor | None, call: Call) -> Tensor:
        formula, a, b, inplace, anchors, given = call
        if given:
            out, (mask, order) = _masked(input, *given, formula, a), given
        elif inplace:
            out, (mask, order) = (input, operators.activate_(input, operand, formula, a, b))
        else:
            out, mask, order = operators.direct(operators.activate)(input, operand, formula, a, b)
        if inplace:
            ctx.mark_dirty(input)
        ctx.save_for_backward(mask, order)
        ctx.formula, ctx.a, ctx.anchors = FORMULAS[formula].backward, a, anchors
        # Stock's gradient has the layout of the activation, but for these that of its own input.
        on_a_view = inplace and formula == "add_relu" and internals.base_of(input) is not input
        ctx.follows_grad = not given and (FORMULAS[formula].follows_grad or on_a_view)
        ctx.other_shape = None if operand is None else operand.shape
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        mask, order = ctx.saved_tensors
        result = _apply_mask(grad, mask, order, ctx.formula, ctx.a, ctx.anchors)
        if ctx.follows_grad and route(grad) is Route.EAGER and grad.stride() != result.stride():
            result = torch.where(grad.new_zeros((), dtype=torch.bool), grad.detach(), result)
        grad = result
        return grad, grad.sum_to_size(ctx.other_shape) if ctx.needs_input_grad[1] else None, None


def _masked(grad: Tensor, mask: Tensor, order: Tensor, formula: str, a: float) -> Tensor:
    if grad.dim() > 1:  # Stock's gradient has the layout of the activation, and so has ours.
        grad = layout.in_order(grad, operators.read_order(order, grad.dim()))
    return operators.direct(operators.apply_mask)(grad, mask, order, formula, a)


def _apply_mask(
    grad: Tensor, mask: Tensor, order: Tensor, formula: str, a: float, anchors: Anchors
) -> Tensor:
    if torch.compiler.is_dynamo_compiling():  # As under compiled autograd.
        return operators.apply_mask(grad, mask, order, formula, a)
    if route(grad) is not Route.EAGER:
        dims = operators.read_order(order, grad.dim())
        bits = layout.unflatten(reference.unpack(mask, grad.numel()), grad.shape, dims)
        result = FORMULAS[formula].apply(reference.widen(grad), None, a, a, bits)[0].to(grad.dtype)
    elif torch.is_grad_enabled():
        result = SafeMask.apply(grad, None, Call(formula, a, a, False, anchors, (mask, order)))
    else:
        return _masked(grad, mask, order, formula, a)
    return anchored(result, anchors)


def _watched(input: Tensor, operand: Tensor | None, call: Call) -> Tensor:
    out = SafeMask.apply(input, operand, call)
    saved = FORMULAS[call.formula].saves[call.inplace]
    tensor = {"input": input, "output": out, "operand": operand, None: None}[saved]
    return out if tensor is None else readers.watch(out, tensor, is_input=saved != "output")


def run(
    op: str, formula: str, input: Tensor, inplace: bool, operand: Tensor | None, *constants: float
) -> Tensor:
    """Run a formula on checked arguments, by the eager route."""
    a, b = (*constants, 0.0, 0.0)[:2]
    recording = is_recording(input, operand)
    if inplace:
        prepare_write(op, input, recording)
    anchors = anchors_of(input, operand) if recording and FORMULAS[formula].activation else []
    return _watched(input, operand, Call(formula, float(a), float(b), bool(inplace), anchors))
