"""The ops that ``torch.nn.functional`` lacks, spelt with stock's ops."""

from typing import Optional

import torch
from torch import Tensor
from torch.jit.annotations import BroadcastingList2
from torch.nn import functional as F


def masked_zero(input: Tensor, mask: Tensor, inplace: bool = False) -> Tensor:
    return input.masked_fill_(mask, 0) if inplace else input.masked_fill(mask, 0)


def winners(input: Tensor, dim: int, index: Tensor | None) -> Tensor:
    if index is None:
        return input.argmax(dim, keepdim=True)
    # A reshape, unlike a test of index.dim(), can be traced by torch.fx.
    return index.long().reshape_as(input.narrow(dim, 0, 1))


def scatter_onehot(
    input: Tensor,
    dim: int = -1,
    index: Tensor | None = None,
    hard: bool = False,
    inplace: bool = False,
) -> Tensor:
    index = winners(input, dim, index)
    if hard:
        finite = torch.where(input.isfinite(), input, 0)  # inf - inf would be NaN.
        out = torch.zeros_like(input).scatter(dim, index, 1) + (finite - finite.detach())
    else:
        out = input.scatter(dim, index, 1)
    return input.copy_(out) if inplace else out


def add_relu(input: Tensor, other: Tensor, inplace: bool = False) -> Tensor:
    return input.add_(other).relu_() if inplace else torch.relu(input + other)


def relu_dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    if inplace:  # Stock's dropout would overwrite the output that relu_ saved.
        return input.copy_(F.dropout(torch.relu(input).clone(), p, training, True))
    return F.dropout(torch.relu(input), p, training)


def relu_max_pool2d(
    input: Tensor,
    kernel_size: BroadcastingList2[int],
    stride: Optional[BroadcastingList2[int]] = None,  # noqa: UP045  It has no "|".
    padding: BroadcastingList2[int] = 0,
    dilation: BroadcastingList2[int] = 1,
    ceil_mode: bool = False,
) -> Tensor:
    return F.max_pool2d(torch.relu(input), kernel_size, stride, padding, dilation, ceil_mode)
