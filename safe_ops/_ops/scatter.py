"""scatter_onehot, which saves a narrow index where that is smaller than a bitmask.

csrc/ops/scatter.cpp is its C++ twin.
"""

from typing import Any, cast

import torch
from torch import Tensor

from .._autograd import readers
from .._autograd.functions import OwnFunction
from .._kernels import layout, operators
from . import autograd, checks, compiled, stock
from .inplace import prepare_write
from .routing import Route, is_recording, route


def _narrowest(size: int) -> torch.dtype:
    if size <= 1 << 8:
        return torch.uint8
    if size <= 1 << 15:
        return torch.int16
    return torch.int32 if size <= 1 << 31 else torch.int64


class SafeScatter(OwnFunction):
    """Writes a constant at the index. With that constant 0, it is its own backward."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, index: Tensor, dim: int, value: float, hard: bool, inplace: bool
    ) -> Tensor:
        ctx.dim, ctx.hard = dim, hard
        if not hard:  # Always a copy: the caller may overwrite an index of their own.
            ctx.save_for_backward(index.to(_narrowest(input.size(dim)), copy=True))
        if not inplace:
            return operators.put(input, index, dim, value, hard)
        operators.put_(input, index, dim, value, hard)
        ctx.mark_dirty(input)
        return input

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.hard:
            grad = clear_winners(grad, ctx.saved_tensors[0], ctx.dim)
        return grad, None, None, None, None, None


def clear_winners(grad: Tensor, index: Tensor, dim: int) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return operators.put(grad, index, dim, 0.0, False)
    if route(grad) is Route.EAGER:
        return SafeScatter.apply(grad, index, dim, 0.0, False, False)
    return grad.scatter(dim, operators.for_each_line(index, grad, dim), 0.0)


def scatter_onehot(
    way: Route, input: Tensor, dim: int, index: Tensor | None, k: int, hard: bool, inplace: bool
) -> Tensor:
    """Run on checked arguments: dim is not negative, and index keeps that dimension."""
    if index is not None:
        checks.check_range("scatter_onehot", index.long(), input.size(dim) if input.dim() else 1)
    if input.dim() == 0 and hard:
        out = scatter_onehot(way, input[None], 0, None, 1, hard, inplace)
        return input if inplace else out[0]
    if way is Route.COMPILED:
        winners = stock.winners(input.detach(), dim, index, k)
        if hard:
            out = straight_through(input, stock.onehot(input, dim, winners), False)
        else:
            out = compiled.run(lambda: input.scatter(dim, winners, 1), input, False)
        return compiled.overwrite(input, out) if inplace else out
    out = _run_eagerly(input, dim, index, k, hard, inplace)
    is_saved = index is not None and index.dtype == torch.int64 and not hard
    return readers.watch(out, cast(Tensor, index), is_input=True) if is_saved else out


def _run_eagerly(
    input: Tensor, dim: int, index: Tensor | None, k: int, hard: bool, inplace: bool
) -> Tensor:
    op = "scatter_onehot"
    if input.dim() == 0:
        flags = torch.ones_like(input, dtype=torch.bool)
        return autograd.run(op, "masked_fill", input, inplace, flags, 1.0)
    index = operators.argmax(input.detach(), dim, k) if index is None else layout.unexpanded(index)
    index_bytes = index.numel() * _narrowest(input.size(dim)).itemsize
    if not hard and input.numel() < 8 * index_bytes and is_recording(input):  # A mask is smaller.
        flags = torch.zeros_like(input, dtype=torch.bool)
        flags = flags.scatter_(dim, operators.for_each_line(index, input, dim), True)
        return autograd.run(op, "masked_fill", input, inplace, flags, 1.0)
    if inplace:
        prepare_write(op, input, is_recording(input))
    return SafeScatter.apply(input, index, dim, 1.0, hard, inplace)


def straight_through(input: Tensor, values: Tensor, inplace: bool) -> Tensor:
    """These values with input's gradient, for the compiler, ``torch.func`` and subclasses.

    Unlike ``values + input - input.detach()``, this is exact at an infinite input.
    """
    out = input if inplace else input.clone(memory_format=torch.contiguous_format)
    if inplace:
        out.mul_(1)  # Stock refuses here whatever may not be overwritten.
    out.detach().copy_(values)
    return out
