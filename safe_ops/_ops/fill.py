"""masked_fill, which keeps one bit for each element that its mask really has.

csrc/ops/fill.cpp is its C++ twin.
"""

from typing import Any

import torch
from torch import Tensor

from .._autograd import readers
from .._autograd.functions import OwnFunction
from .._kernels import layout, operators
from . import autograd, checks, compiled, constants, stock
from .inplace import prepare_write
from .routing import Route, is_recording, route, route_call


class SafeBroadcastFill(OwnFunction):
    @staticmethod
    def forward(ctx: Any, input: Tensor, mask: Tensor, value: float, inplace: bool) -> Tensor:
        passes = mask.logical_not().contiguous().view(torch.uint8).view(-1)
        packed = passes.new_zeros((passes.numel() + 7) // 8)
        for bit, row in enumerate(passes.split(len(packed))):  # As Fold in csrc/kernels/kernels.h.
            packed[: len(row)].add_(row, alpha=1 << bit)
        ctx.save_for_backward(packed)
        ctx.shape = mask.shape
        if not inplace:
            return operators.direct(operators.activate)(input, mask, "masked_fill", value, 0.0)[0]
        operators.activate_(input, mask, "masked_fill", value, 0.0)
        ctx.mark_dirty(input)
        return input

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return clear_filled(grad, ctx.saved_tensors[0], ctx.shape), None, None, None


def clear_filled(grad: Tensor, packed: Tensor, shape: list[int]) -> Tensor:
    count = torch.Size(shape).numel()
    operators.check_bytes("mask", packed, (count + 7) // 8)
    passes = torch.stack([packed & 1 << bit for bit in range(8)])
    mask = (passes == 0).view(-1)[:count].view(shape)
    if torch.compiler.is_dynamo_compiling() or route(grad) is not Route.EAGER:
        return grad.masked_fill(mask, 0)
    return fill("masked_fill", grad, mask, 0, False)


def fill(op: str, input: Tensor, mask: Tensor, value: Any, inplace: bool) -> Tensor:
    """Run a call that the C++ node has declined."""
    way = route_call(op, input, mask=mask)
    if checks.can_inspect(input, mask):
        if mask.dtype != torch.bool:
            raise TypeError(f"{op}: mask must be bool, not {mask.dtype}. Pass mask != 0.")
        checks.check_device(op, "mask", mask, input)
        shape = checks.broadcast_shape(op, "mask", input, mask, inplace)
    if way is Route.STOCK or not (
        constants.is_nan(value) or constants.are_plain(input.dtype, value)
    ):
        return stock.masked_fill(input, mask, value, inplace)
    if way is Route.COMPILED:
        return compiled.run(lambda: stock.masked_fill(input, mask, value, inplace), input, inplace)
    wide = input if list(input.shape) == shape else input.expand(shape)
    if is_recording(input) and wide.numel():
        own = layout.unexpanded(mask)
        # A full mask is saved with the order of its bits.
        if own.numel() < wide.numel() or own.numel() < (own.numel() + 7) // 8 + wide.dim():
            if inplace:
                prepare_write(op, input, recording=True)
            out = SafeBroadcastFill.apply(wide, own, float(value), bool(inplace))
            return readers.watch(out, mask, is_input=True)
    return autograd.run(op, "masked_fill", wide, inplace, mask, value)
