"""Memory order, as in csrc/ops/layout.h. An order lists dimensions, outermost first."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Order = list[int]


def empty_pointwise(tensor: Tensor) -> Tensor:
    """An output laid out as a pointwise op of stock's with this one input would lay it out."""
    for usual in (torch.contiguous_format, torch.channels_last):
        if tensor.is_contiguous(memory_format=usual):
            return torch.empty_like(tensor, memory_format=usual)
    return torch.empty_like(tensor)


def is_settled(tensor: Tensor) -> bool:
    """Whether a chain of pointwise ops on it gives the strides that one op does, on any device.

    That can fail only for a dimension that has no place of its own in the memory order.
    """
    shape, strides = tensor.shape, list(tensor.stride())
    if min(shape, default=2) > 1:
        return 0 not in strides
    is_planar = tensor.is_contiguous() or len(shape) != 4
    return strides == dense_strides(shape, list(range(len(shape))) if is_planar else [0, 2, 3, 1])


def order_of(tensor: Tensor) -> list[int]:
    if tensor.is_contiguous():
        return list(range(tensor.dim()))
    if 0 in tensor.stride():  # An expanded dimension has no place of its own.
        tensor = torch.empty_like(tensor)
    return sorted(range(tensor.dim()), key=lambda d: -tensor.stride()[d])


def dense_strides(sizes: Sequence[int], order: Order) -> list[int]:
    strides, step = [0] * len(sizes), 1
    for d in reversed(order):
        strides[d] = step
        step *= max(sizes[d], 1)
    return strides


def is_dense(tensor: Tensor) -> bool:
    return tensor.permute(order_of(tensor)).is_contiguous()


def is_plain(tensor: Tensor, order: Order) -> bool:
    """Whether this is the order of the dimensions themselves, and the tensor is dense in it."""
    return tensor.is_contiguous() and order == sorted(order)


def flatten(tensor: Tensor, order: Order) -> Tensor:
    """The elements in this order: a view if the tensor is dense in it, else a copy."""
    if is_plain(tensor, order):
        return tensor.as_strided((tensor.numel(),), (1,))  # Unlike view, this checks the storage.
    return tensor.permute(order).contiguous().view(-1)


def unflatten(flat: Tensor, sizes: Sequence[int], order: Order) -> Tensor:
    return flat.as_strided(sizes, dense_strides(sizes, order))


def in_order(tensor: Tensor, order: Order) -> Tensor:
    """The tensor itself if it is dense in this order, or else a copy that is."""
    if is_plain(tensor, order) or tensor.permute(order).is_contiguous():
        return tensor
    strides = dense_strides(tensor.shape, order)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def unexpanded(tensor: Tensor) -> Tensor:
    """Without the repeats of an expanded dimension."""
    for d, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        tensor = tensor.narrow(d, 0, 1) if stride == 0 and size > 1 else tensor
    return tensor


def flatten_broadcast(tensor: Tensor, sizes: Sequence[int], order: Order) -> tuple[Tensor, int]:
    """Values and a count, such that element i is ``values[i // count % len(values)]``.

    Only a broadcast in the middle of the order is written out.
    """
    spread = tensor.expand(sizes).permute(order)
    varying = [d for d in range(len(sizes)) if spread.size(d) > 1 and spread.stride(d)]
    start, stop = (varying[0], varying[-1] + 1) if varying else (0, 0)
    core = tuple(slice(None) if start <= d < stop else slice(1) for d in range(len(sizes)))
    return spread[core].contiguous().view(-1), math.prod(spread.shape[stop:])


def _has_a_repeated_offset(tensor: Tensor) -> bool:
    """For strides that interleave, where only the offsets themselves can tell."""
    steps = list(zip(tensor.stride(), tensor.shape, strict=True))
    if sum(stride * (size - 1) for stride, size in steps) + 1 < tensor.numel():
        return True
    offsets = torch.zeros((), dtype=torch.int64, device="cpu")
    for stride, size in steps:
        offsets = offsets[..., None] + torch.arange(size, device="cpu") * stride
    return offsets.unique().numel() < tensor.numel()


def may_overlap(tensor: Tensor) -> bool:
    """Whether two elements share an address."""
    if tensor.is_contiguous():
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return _has_a_repeated_offset(tensor)
        reach += stride * (size - 1)
    return False
