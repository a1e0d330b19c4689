"""The autograd Function of every one-bit op. csrc/autograd/node.cpp is its C++ twin.

Forward saves a packed mask and nothing of the input or output. Backward applies that
mask to the gradient, which is linear and diagonal, and so its own backward.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _layout, _primitives, _private
from ._backends import native, reference
from ._formulas import ADD_RELU, FORMULAS
from ._inplace import overwrite, prepare_write, spare_producer
from ._routing import Route, is_recording, route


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

    formula: int
    a: float
    anchor: Tensor | None


class SafeMask(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        operand: Tensor | None,
        formula: int,
        a: float,
        b: float,
        inplace: bool,
        anchor: list[Tensor | None],
    ) -> Tensor:
        if inplace:
            out, (mask, order) = (input, _primitives.activate_(input, operand, formula, a, b))
            ctx.mark_dirty(input)
        else:
            out, mask, order = _primitives.activate(input, operand, formula, a, b)
        ctx.save_for_backward(mask, order)
        ctx.formula, ctx.a, ctx.anchor = FORMULAS[formula].backward, a, anchor[0]
        ctx.other_shape = operand.shape if formula == ADD_RELU and operand is not None else None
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
        grad = _layout.in_order(grad, _primitives.read_order(order, grad.dim()))
        return _primitives.apply_mask(grad, mask, order, step.formula, step.a)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return apply_mask(grad, *ctx.saved_tensors, *ctx.step), None, None, None


def apply_mask(
    grad: Tensor, mask: Tensor, order: Tensor, formula: int, a: float, anchor: Tensor | None
) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return _primitives.apply_mask(grad, mask, order, formula, a)
    if route(grad) is Route.EAGER:
        result = SafeMaskGradient.apply(grad, mask, order, _Step(formula, a, anchor))
    else:
        dims = _primitives.read_order(order, grad.dim())
        bits = _layout.unflatten(reference.unpack(mask, grad.numel()), grad.shape, dims)
        result, _ = FORMULAS[formula].expression(reference.widen(grad), None, a, 0.0, bits)
    return anchored(result.to(grad.dtype), anchor)


def activate(
    op: str,
    way: Route,
    input: Tensor,
    formula: int,
    a: float,
    b: float,
    inplace: bool,
    operand: Tensor | None,
) -> Tensor:
    """Run a formula on checked arguments, by any route but the stock one."""
    if way is Route.COMPILED:
        out = SafeMask.apply(input, operand, formula, a, b, False, [None])
        return overwrite(input, out) if inplace else out
    recording = is_recording(input, operand)
    if inplace:
        prepare_write(op, input, recording)
    anchor = anchor_to(input, operand) if recording and FORMULAS[formula].activation else None
    # In a list the anchor is no input, and so costs an ordinary backward nothing.
    return SafeMask.apply(input, operand, formula, a, b, inplace, [anchor])


@_private.never_compiled
def _apply_mask_for_node(
    grad: Tensor, mask: Tensor, order: Tensor, formula: int, a: float, inputs: list[Tensor]
) -> Tensor:
    return apply_mask(grad, mask, order, formula, a, anchor_to(*inputs))


native.on_load.append(lambda ext: ext.set_node_callbacks(spare_producer, _apply_mask_for_node))
