"""What each name that ``patch()`` takes overrides in the dispatcher, and with what."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch as internals
from .. import functional
from .._ops import draws
from .._ops.affine import is_affine_batch_norm, is_affine_convolution, without_input
from .._ops.pooling import try_max_pool1d, try_max_pool2d
from .._ops.routing import Route, route, takes_from_stock

# Given a call of stock's op and its arguments, returns the result, or None for stock's.
Override = Callable[..., Tensor | None]


def _relu(inplace: bool, input: Tensor) -> Tensor | None:
    return functional.relu(input, inplace) if takes_from_stock(input, inplace) else None


def _leaky_relu(inplace: bool, input: Tensor, slope: float = 0.01) -> Tensor | None:
    is_taken = takes_from_stock(input, inplace, slope)
    return functional.leaky_relu(input, slope, inplace) if is_taken else None


def _hardtanh(inplace: bool, input: Tensor, low: float = -1, high: float = 1) -> Tensor | None:
    if takes_from_stock(input, inplace, low, high) and low <= high:
        return functional.hardtanh(input, low, high, inplace)
    return None


def _relu6(inplace: bool, input: Tensor, *bounds: float) -> Tensor | None:
    return _hardtanh(inplace, input, *bounds) if bounds == (0, 6) else None


def _threshold(inplace: bool, input: Tensor, threshold: float, value: float) -> Tensor | None:
    if takes_from_stock(input, inplace, threshold, value):
        return functional.threshold(input, threshold, value, inplace)
    return None


def _drop(inplace: bool, input: Tensor, p: float, training: bool) -> Tensor | None:
    if not draws.is_faster(input, inplace):
        return None
    if takes_from_stock(input, inplace) and draws.is_covered(input, p, training):
        return functional.dropout(input, p, training, inplace)
    return None


def _fill(inplace: bool, input: Tensor, mask: Tensor, value: float) -> Tensor | None:
    """Stock's result and its gradient are contiguous, whatever the input's layout."""
    if not takes_from_stock(input, inplace, value) or route(input, mask) is not Route.EAGER:
        return None
    pairs = zip(reversed(mask.shape), reversed(input.shape), strict=False)
    fits = mask.dim() <= input.dim() and all(size in (1, full) for size, full in pairs)
    if fits and input.is_contiguous() and (mask.dtype, mask.device) == (torch.bool, input.device):
        return functional.masked_fill(input, mask, value, inplace=inplace)
    return None


def _instead(attempt: Callable[..., Tensor | None], *leading: Any) -> Override:
    return lambda stock, *args: attempt(*leading, *args)


def _both_ways(op: str, attempt: Callable[..., Tensor | None]) -> dict[str, Override]:
    return {op: _instead(attempt, False), f"{op}_": _instead(attempt, True)}


def _affine(*ops: str, when: Callable[..., bool] = lambda *_: True) -> dict[str, Override]:
    def override(stock: Callable[[], Tensor], *args: Any) -> Tensor | None:
        tensors = [argument for argument in args if isinstance(argument, Tensor)]
        return without_input(stock, *tensors) if when(*args) else None

    return dict.fromkeys(ops, override)


# csrc/ops/patch.cpp lists the same ops.
OVERRIDES: dict[str, dict[str, Override]] = {
    "relu": _both_ways("relu", _relu),
    "leaky_relu": _both_ways("leaky_relu", _leaky_relu),
    "relu6": _both_ways("hardtanh", _relu6),
    "hardtanh": _both_ways("hardtanh", _hardtanh),
    "threshold": _both_ways("threshold", _threshold),
    "dropout": _both_ways("dropout", _drop),
    "masked_fill": {
        "masked_fill.Scalar": _instead(_fill, False),
        "masked_fill_.Scalar": _instead(_fill, True),
    },
    "max_pool": {"max_pool1d": _instead(try_max_pool1d), "max_pool2d": _instead(try_max_pool2d)},
    "avg_pool": _affine("avg_pool2d", "avg_pool3d", *internals.ADAPTIVE_AVERAGE_POOLS),
    "reflection_pad": _affine("reflection_pad1d", "reflection_pad2d", "reflection_pad3d"),
    "conv": _affine("convolution", when=is_affine_convolution),
    "batch_norm": _affine("batch_norm", when=is_affine_batch_norm),
}
