"""Draws the elements that dropout keeps, with the same random numbers as stock."""

import functools
from typing import Any

import torch
from torch import Tensor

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
    scale = _scale(p, input.dtype)
    return torch.empty_like(input, dtype=torch.bool).bernoulli_(1 - p), scale, scale


def _draw_as_cuda(input: Tensor, p: float, inplace: bool) -> tuple[Tensor, float, float]:
    if not inplace:
        # Stock's fused kernel numbers its draws in its own way, so only it can match. It
        # rounds 1 - p before it divides, and its backward does not.
        kept = torch.native_dropout(input.detach(), p, True)[1]
        return kept, 1 / (1 - p), 1 / rounded(1 - p, _wide(input.dtype))
    # The noise has the input's type, and float64 draws other numbers than the rest.
    drawn = torch.float64 if input.dtype == torch.float64 else torch.bool
    scale = rounded(1 / (1 - p), input.dtype)
    return torch.empty_like(input, dtype=drawn).bernoulli_(1 - p).bool(), scale, scale


def _wide(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32


@functools.lru_cache(64)
def _scale(p: float, dtype: torch.dtype) -> float:
    """Stock divides its noise by 1 - p, which rounds the quotient to the input's type."""
    return rounded(1 / rounded(1 - p, _wide(dtype)), dtype)
