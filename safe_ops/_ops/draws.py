"""Draws the elements that dropout keeps, with the same random numbers as stock."""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import _torch as internals
from .._kernels import backends
from .constants import rounded


def is_covered(input: Tensor, p: Any, training: Any) -> bool:
    """Whether stock would draw, and in a way that is mirrored here."""
    drawn = isinstance(p, float) and 0 < p < 1 and training is True and input.numel() > 0
    return drawn and (input.is_cpu or input.is_cuda)


def is_faster(input: Any, inplace: Any) -> bool:
    """On a GPU stock's fused dropout keeps only a byte, and packing that costs a launch."""
    return bool(inplace) or not getattr(input, "is_cuda", False)


def draw(input: Tensor, p: float, inplace: bool) -> tuple[Tensor, float, float]:
    """Which elements are kept, and what backward and forward multiply those by."""
    if input.is_cuda:
        return _draw_as_cuda(input, p, inplace)
    kept, scale = torch.empty_like(input, dtype=torch.bool), _scale(p, input.dtype)
    # A dispatch mode must see stock's draw, so that it can replay it.
    if not internals.in_dispatch_mode() and backends.extension() and _draws_as_stock():
        torch.ops.safe_ops.bernoulli_.default(kept, 1 - p, torch.default_generator)
        return kept, scale, scale
    return kept.bernoulli_(1 - p), scale, scale


def _draw_as_cuda(input: Tensor, p: float, inplace: bool) -> tuple[Tensor, float, float]:
    if not inplace:
        # Stock's fused kernel numbers its draws in its own way, so only it can match. It
        # rounds 1 - p before it divides, and its backward does not.
        kept = torch.native_dropout(input.detach(), p, True)[1]
        wide = torch.promote_types(input.dtype, torch.float32)
        return kept, 1 / (1 - p), 1 / rounded(1 - p, wide)
    # The noise has the input's type, and float64 draws other numbers than the rest.
    drawn = torch.float64 if input.dtype == torch.float64 else torch.bool
    scale = rounded(1 / (1 - p), input.dtype)
    return torch.empty_like(input, dtype=drawn).bernoulli_(1 - p).bool(), scale, scale


@functools.cache
def _draws_as_stock() -> bool:
    """Where torch draws through MKL instead, the extension's numbers would differ."""
    flags = torch.empty(2, 1001, dtype=torch.bool, device="cpu")
    ours, stock = torch.Generator(), torch.Generator()
    torch.ops.safe_ops.bernoulli_.default(flags[0], 0.3, ours)
    flags[1].bernoulli_(0.3, generator=stock)
    return torch.equal(*flags) and torch.equal(ours.get_state(), stock.get_state())


@functools.lru_cache(64)
def _scale(p: float, dtype: torch.dtype) -> float:
    """Stock divides its noise by 1 - p, which rounds the quotient to the input's type."""
    return rounded(1 / rounded(1 - p, torch.promote_types(dtype, torch.float32)), dtype)
