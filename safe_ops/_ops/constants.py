"""An op's numeric arguments: which ones the kernels take, and how stock rounds them."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor


def plain(value: Any) -> Any:
    """A NumPy integer or float as Python's own, since stock takes those. Others stay."""
    is_numpys = type(value).__module__ == "numpy" and isinstance(value, numbers.Real)
    return value.item() if is_numpys else value


def is_nan(value: Any) -> bool:
    return isinstance(value, float) and value != value


def are_plain(dtype: torch.dtype, *constants: Any) -> bool:
    """Whether these are numbers that fit the type. Stock judges any others."""
    limit = torch.finfo(dtype).max
    return all(
        isinstance(c, (int, float)) and (abs(c) <= limit or abs(c) == math.inf)
        for c in map(plain, constants)
    )


def rounded(value: float, dtype: torch.dtype) -> float:
    """What value becomes in this type. Unlike a tensor's item(), Dynamo can trace this."""
    if dtype.itemsize == 2:  # Stock narrows in two steps.
        value = rounded(value, torch.float32)
    if dtype == torch.float64 or abs(value) == math.inf:
        return value
    limits = torch.finfo(dtype)
    spacing = math.ldexp(limits.eps, math.frexp(max(abs(value), limits.tiny))[1] - 1)
    nearest = round(value / spacing) * spacing
    return nearest if abs(nearest) <= limits.max else math.copysign(math.inf, value)


def compared_as_stock(input: Any, threshold: Any) -> Any:
    """On a GPU stock rounds a threshold to a 16-bit input's type. On the CPU it does not."""
    if not isinstance(input, Tensor) or input.is_cpu or input.dtype.itemsize != 2:
        return threshold
    fits = input.is_floating_point() and are_plain(input.dtype, threshold)
    return rounded(plain(threshold), input.dtype) if fits else threshold
