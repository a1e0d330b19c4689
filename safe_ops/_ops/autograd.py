"""The autograd Function of every one-bit op. csrc/ops/node.cpp is its C++ twin.

Forward saves a packed mask and nothing of the input or output. Backward applies that
mask to the gradient, which is linear and diagonal, and so its own backward.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels import layout, operators, reference
from .._kernels.formulas import FORMULAS
from .inplace import overwrite, prepare_write
from .routing import Route, is_recording, route


def anchor_to(*inputs: Tensor | None) -> Tensor | None:
    """A zero that depends on the inputs, and keeps none of their memory.

    In stock, an activation's gradient depends on its input, with derivative zero. A
    gradient penalty needs that edge to reach the biases that come before it.
    """
    zeros = [x.as_strided((0,), (1,)).sum() for x in inputs if x is not None and x.requires_grad]
    return sum(zeros[1:], zeros[0]) if zeros else None


def anchored(grad: Tensor, anchor: Tensor | None) -> Tensor:
    if anchor is None or not torch.is_grad_enabled():
        return grad
    return grad - anchor  # Adding would turn -0.0 into 0.0.


class _Step(NamedTuple):
    """All that backward needs besides its saved tensors."""

    formula: str
    a: float
    anchor: Tensor | None


class SafeMask(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        operand: Tensor | None,
        formula: str,
        a: float,
        b: float,
        inplace: bool,
        anchor: list[Tensor | None],
    ) -> Tensor:
        if inplace:
            out, (mask, order) = (input, operators.activate_(input, operand, formula, a, b))
            ctx.mark_dirty(input)
        else:
            out, mask, order = operators.activate(input, operand, formula, a, b)
        ctx.save_for_backward(mask, order)
        ctx.formula, ctx.a, ctx.anchor = FORMULAS[formula].backward, a, anchor[0]
        ctx.other_shape = None if operand is None else operand.shape
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        mask, order = ctx.saved_tensors
        grad = apply_mask(grad, mask, order, ctx.formula, ctx.a, ctx.anchor)
        for_other = grad.sum_to_size(ctx.other_shape) if ctx.needs_input_grad[1] else None
        return grad, for_other, None, None, None, None, None


class SafeMaskGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, mask: Tensor, order: Tensor, step: _Step) -> Tensor:
        ctx.save_for_backward(mask, order)
        ctx.step = step
        # Stock's gradient has the layout of the activation, and so has ours.
        grad = layout.in_order(grad, operators.read_order(order, grad.dim()))
        return operators.apply_mask(grad, mask, order, step.formula, step.a)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return apply_mask(grad, *ctx.saved_tensors, *ctx.step), None, None, None


def apply_mask(
    grad: Tensor, mask: Tensor, order: Tensor, formula: str, a: float, anchor: Tensor | None
) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return operators.apply_mask(grad, mask, order, formula, a)
    if route(grad) is Route.EAGER:
        result = SafeMaskGradient.apply(grad, mask, order, _Step(formula, a, anchor))
    else:
        dims = operators.read_order(order, grad.dim())
        bits = layout.unflatten(reference.unpack(mask, grad.numel()), grad.shape, dims)
        result, _ = FORMULAS[formula].apply(reference.widen(grad), None, a, 0.0, bits)
    return anchored(result.to(grad.dtype), anchor)


def run(
    op: str,
    way: Route,
    formula: str,
    input: Tensor,
    inplace: bool,
    operand: Tensor | None,
    *constants: float,
) -> Tensor:
    """Run a formula on checked arguments, by the compiled or the eager route."""
    a, b = (*constants, 0.0, 0.0)[:2]
    if way is Route.COMPILED:
        out = SafeMask.apply(input, operand, formula, float(a), float(b), False, [None])
        return overwrite(input, out) if inplace else out
    recording = is_recording(input, operand)
    if inplace:
        prepare_write(op, input, recording)
    anchor = anchor_to(input, operand) if recording and FORMULAS[formula].activation else None
    # In a list the anchor is no input, and so costs an ordinary backward nothing.
    return SafeMask.apply(input, operand, formula, float(a), float(b), bool(inplace), [anchor])
