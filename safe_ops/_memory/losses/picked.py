"""``logsumexp`` and ``gather``, which give a log-probability as ``logit - logsumexp(logits)``."""

from typing import Any

from torch import Tensor

from ... import _torch as internals
from ..._autograd.functions import OwnFunction
from ..._autograd.stand_ins import overwritten
from ..._ops.routing import Route, route
from ..._saved import stack
from .large import dropper_for, is_row_major, is_widened, may_work_in_place


class LeanLogsumexp(OwnFunction):
    """Its backward makes one tensor of the input's size, where stock's makes three."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, dims: list[int], keepdim: bool) -> Tensor:
        out = input.logsumexp(dims, keepdim)
        reduced = {dim % input.dim() for dim in dims}
        ctx.shape = [1 if dim in reduced else size for dim, size in enumerate(input.shape)]
        ctx.save_for_backward(input, out)
        return out

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, out = ctx.saved_tensors
        grad, shifted = grad.reshape(ctx.shape), input - out.reshape(ctx.shape)
        if may_work_in_place(grad) and is_row_major(input) and not is_widened(input):
            return shifted.exp_().mul_(grad), None, None
        return grad * shifted.exp(), None, None


def logsumexp(input: Tensor, dims: list[int], keepdim: bool = False) -> Tensor | None:
    is_taken = dims and dropper_for(input) and not is_widened(input)
    return LeanLogsumexp.apply(input, dims, keepdim) if is_taken else None


class LeanGather(OwnFunction):
    """Stock saves the input for the sake of its shape. This keeps only stock's check of it."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, dim: int, index: Tensor) -> Tensor:
        ctx.dim, ctx.shape, ctx.input = dim, input.shape, _Version(input)
        ctx.save_for_backward(index)
        return input.gather(dim, index)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (index,) = ctx.saved_tensors
        if ctx.input.has_moved():
            raise overwritten(grad.dtype, ctx.shape, "is at a later version")
        zeros = grad.new_zeros(ctx.shape)
        add = zeros.scatter_add_ if route(grad) is Route.EAGER else zeros.scatter_add
        return add(ctx.dim, index, grad), None, None


class _Version:
    __slots__ = ("has_moved",)  # A guard need not look in here.

    def __init__(self, tensor: Tensor) -> None:
        self.has_moved = internals.watch_version(tensor)


def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor | None:
    """A guard must see the input saved, in order to cure or to report a write to it."""
    is_taken = not sparse_grad and stack.keeper() is None and dropper_for(input, index)
    return LeanGather.apply(input, dim, index) if is_taken else None
