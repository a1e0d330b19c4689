"""A short comparison of a backend with stock's ops, run before its first use."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from . import reference
from .interface import Kernels


def _sample(count: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    values = [(i * 37 % 101 - 50) / 7 for i in range(count)]
    values[3:7] = float("nan"), float("inf"), float("-inf"), 0.0
    return torch.tensor(values, dtype=dtype, device=device)


def _results(kernels: Any, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    def new(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.ones(shape, dtype=dtype, device=device)

    x, mask = _sample(210, device, torch.float32), new(27, dtype=torch.uint8)
    kernels.pack(x > 1, True, mask)
    yield "pack", mask.clone()
    for formula, dtype in (
        ("relu", torch.float32),
        ("select", torch.float32),
        ("add_relu", torch.float64),
        ("leaky_relu", torch.float16),
        ("leak", torch.bfloat16),
    ):
        values, out = _sample(210, device, dtype), new(210, dtype=dtype)
        other = values[10:15] if formula == "add_relu" else None
        kernels.map(formula, 0.3, 0.0, values, other, 2, out, mask)
        yield f"map in {dtype}", out
        yield f"the mask in {dtype}", mask.clone()

    index, lines = new(2, 3, dtype=torch.int64), new(2, 35, 3)
    kernels.argmax(x.view(2, 35, 3), index)
    kernels.put(lines, index, 5.0)
    yield "argmax and put", lines

    window = (2, 2), (2, 2), (0, 0), (1, 1)
    out, places = new(1, 3, 17, 1), new(1, 3, 17, 1, dtype=torch.uint8)
    grad = new(1, 6, 35, 1)
    kernels.pool(x.view(grad.shape), window, True, out, places)
    kernels.unpool(out, places, window, grad)
    yield "pool and unpool", grad


def _compare(kernels: Kernels, device: torch.device) -> None:
    pairs = zip(_results(kernels, device), _results(reference, device), strict=True)
    for (what, got), (_, wanted) in pairs:
        if not ((got == wanted) | (got != got) & (wanted != wanted)).all():
            raise RuntimeError(f"it disagrees with stock PyTorch on {what}")


def check(kernels: Kernels, device: torch.device) -> None:
    """Raise unless the kernels agree with stock."""
    # A new thread is free of the caller's modes, hooks, autocast and transforms.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_compare, kernels, device).result()
