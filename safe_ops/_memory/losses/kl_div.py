"""``kl_div``, which makes one tensor of its inputs' size where stock's forward makes three.

Its terms are finished in pieces, by ops that round alike wherever a tensor is cut. Stock then sums
them in one call.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ... import _torch as internals
from ..._autograd.functions import OwnFunction
from ..._kernels import layout
from .large import CPU_PIECE_BYTES, FEWEST_PIECES, Held, dropper_for, may_work_in_place

_NONE, _MEAN, _SUM = range(3)


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    first = tensors[0]
    count = max(FEWEST_PIECES, first.nbytes // CPU_PIECE_BYTES * first.is_cpu)
    return zip(*(t.view(-1).chunk(count) for t in tensors), strict=True)


def _reduced(ctx: Any, terms: Tensor, reduction: int) -> Tensor:
    ctx.reduction, ctx.count = reduction, terms.numel()
    return terms if reduction == _NONE else terms.mean() if reduction == _MEAN else terms.sum()


def _for_terms(ctx: Any, grad: Tensor, like: Tensor) -> Tensor:
    if ctx.reduction != _MEAN:
        return grad.expand_as(like)
    if torch.is_grad_enabled():  # A second derivative sums in this order.
        return grad.expand_as(like) / ctx.count
    return (grad / ctx.count).expand_as(like)


class LeanKlDiv(OwnFunction):
    """``xlogy(target, target) - target * input``, for a target that needs no gradient."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, target: Tensor, reduction: int) -> Tensor:
        terms = torch.xlogy(target, target)
        for piece, given, wanted in _pieces(terms, input, target):
            piece.sub_(wanted * given)
        ctx.save_for_backward(target)
        return _reduced(ctx, terms, reduction)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (target,) = ctx.saved_tensors
        grad = _for_terms(ctx, grad, target)
        return (grad * target).neg_() if may_work_in_place(grad) else -grad * target, None, None


class LeanKlDivOfLogs(OwnFunction):
    """``target.exp() * (target - input)``.

    It takes the target once for each use, so that its gradients are added up as in stock. Two
    more outputs, which have no memory, stand for the two factors in a second derivative.
    """

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, target: Tensor, _: Tensor, options: tuple[Any, ...]
    ) -> Any:
        dropper, reduction = options
        terms = target.exp()
        for piece, given, wanted in _pieces(terms, input, target):
            piece.mul_(wanted - given)
        out = _reduced(ctx, terms, reduction)
        del terms, piece
        ctx.target = Held(dropper, target)
        ctx.input = Held(dropper, input) if target.requires_grad else None
        stand_ins = [input.new_zeros(()).expand_as(input) for _ in range(2)]
        ctx.save_for_backward(*stand_ins)
        ctx.set_materialize_grads(False)
        return out, *stand_ins

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, grad: Any, for_exp: Any, for_gap: Any) -> tuple[Tensor | None, ...]:
        exp_stand_in, gap_stand_in = ctx.saved_tensors
        gap, exp = ctx.input and ctx.input.take(), ctx.target.take()
        gap = None if gap is None else torch.sub(exp, gap, out=gap)
        exp.exp_()
        grad = None if grad is None else _for_terms(ctx, grad, exp)
        if grad is not None and for_exp is None and for_gap is None and may_work_in_place(grad):
            through_exp = None if gap is None else gap.mul_(grad).mul_(exp)
            for_gap = exp.mul_(grad)
            if gap is None:
                return for_gap.neg_(), None, None, None
        else:
            exp = exp if gap is None else exp + exp_stand_in
            if grad is not None:
                for_gap = _sum(for_gap, grad * exp)
                for_exp = None if gap is None else _sum(for_exp, grad * (gap + gap_stand_in))
            through_exp = None if for_exp is None else for_exp * exp
        for_input = -for_gap if for_gap is not None and ctx.needs_input_grad[0] else None
        uses = (through_exp, for_gap) if _is_exp_made_last() else (for_gap, through_exp)
        return for_input, *uses, None


def _sum(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first + second


@functools.cache
def _is_exp_made_last() -> bool:
    """That is left to the compiler of torch. Backward runs the later of two nodes first."""
    target = torch.zeros(1, device="cpu", requires_grad=True)
    product: Any = torch.kl_div(target.detach(), target, _NONE, log_target=True).grad_fn
    exp, gap = (internals.sequence_number(node) for node, _ in product.next_functions)
    return exp > gap


def kl_div(
    input: Tensor, target: Tensor, reduction: int = _MEAN, *, log_target: bool = False
) -> Tensor | None:
    dropper = dropper_for(input, target)
    if not dropper or (input.shape, input.dtype) != (target.shape, target.dtype):
        return None
    if not all(t.is_contiguous() and layout.is_settled(t) for t in (input, target)):
        return None
    if log_target:
        _is_exp_made_last()  # It needs a graph, which backward would not record.
        return LeanKlDivOfLogs.apply(input, target, target, (dropper, reduction))[0]
    return None if target.requires_grad else LeanKlDiv.apply(input, target, reduction)
