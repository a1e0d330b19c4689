"""A comparison of a backend with stock's ops, run before its first use."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._build import first_use
from .._torch.stock import max_pool2d, rectify
from . import reference
from .formulas import FORMULAS, Formula

_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Two whole blocks of the widest kernel, and a ragged tail.
_SHAPE = (3, 37, 38)
Comparison = tuple[str, Tensor, Tensor]


def _sample(device: torch.device) -> Tensor:
    steps = torch.arange(_SHAPE[0] * _SHAPE[1] * _SHAPE[2], device="cpu")
    values = (steps * 37 % 101 - 50).float() / 7
    for offset, special in enumerate((torch.nan, torch.inf, -torch.inf, 0.0, 0.25, 1.5)):
        values[offset + 3 :: 701] = special
    return values.to(device)


def _packed(flags: Tensor) -> Tensor:
    mask = flags.new_empty((flags.numel() + 7) // 8, dtype=torch.uint8)
    reference.pack(flags, False, mask)
    return mask


@torch.no_grad()
def gradients_of(out: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    """Stock's, through a chain of nodes. Starting the engine would forbid a later fork."""
    node: Any = out.grad_fn
    grads = (grad,)
    while node.next_functions:
        found = node(grads[0])
        grads, node = found if isinstance(found, tuple) else (found,), node.next_functions[0][0]
    return grads


def _formula(
    kernels: Any, row: Formula, x: Tensor, flags: Tensor, mask: Tensor
) -> Iterator[Comparison]:
    a, b, what = 0.25, 1.5, f"{row.name} in {x.dtype}"
    other, out = x.flip(0), torch.empty_like(x)
    kernels.map(row.name, a, b, x, other if row.binary else None, 1, out, mask)
    leaf = x.clone().requires_grad_(row.activation)
    wanted = row.stock(leaf, other, a, b, flags)
    yield what, out, wanted.detach()
    if row.activation:  # Its mask is right if it gives stock's gradient.
        slopes = gradients_of(
            row.stock(leaf, other, a, a if row.gate else b, flags), torch.ones_like(x)
        )[0]
        bits = reference.unpack(mask, x.numel())
        got = FORMULAS[row.backward].stock(torch.ones_like(x), other, a, a, bits)
        # Stock's own loops disagree on the gradient at NaN, where it is not 1.
        yield f"the mask of {what}", got, slopes.where((x == x) | (got == slopes), got)


def _comparisons(kernels: Any, device: torch.device, every_type: bool) -> Iterator[Comparison]:
    x = _sample(device)
    flags = x.roll(11) > 1
    mask = _packed(flags)
    packed = torch.empty_like(mask)
    kernels.pack(~flags, True, packed)
    yield "pack", packed, mask
    for number, row in enumerate(FORMULAS.values()):
        for dtype in _TYPES if every_type else [_TYPES[number % len(_TYPES)]]:
            yield from _formula(kernels, row, x.to(dtype), flags, mask.clone())

    for lines, k in itertools.product((x.view(_SHAPE), x.view(_SHAPE[0], -1, 1)), (1, 3)):
        index, out = torch.empty_like(lines[:, :k], dtype=torch.int64), lines.clone()
        kernels.argmax(lines, index)
        kernels.put(out, index, 5.0)
        largest = lines.argsort(dim=1, descending=True, stable=True)[:, :k]
        yield "argmax and put", out, lines.scatter(1, largest, 5.0)

    if hasattr(kernels, "pool"):
        yield from _pooling(kernels, x)


def _pooling(kernels: Any, x: Tensor) -> Iterator[Comparison]:
    window = (2, 2), (2, 2), (0, 0), (1, 1)
    images = x.view(_SHAPE).nan_to_num().requires_grad_()
    wanted = max_pool2d(rectify(images), *window)
    out, grad = (torch.empty_like(t[..., None]) for t in (wanted.detach(), images.detach()))
    places = torch.empty_like(out, dtype=torch.uint8)
    kernels.pool(images.detach()[..., None], window, True, out, places)
    yield "pool", out[..., 0], wanted.detach()
    kernels.unpool(out, places, window, grad)
    yield "unpool", grad[..., 0], gradients_of(wanted, wanted.detach())[0]

    packed, back = places.new_empty((places.numel() + 1) // 2), torch.empty_like(places)
    kernels.fold(places.view(-1), 4, packed, False)
    kernels.fold(back.view(-1), 4, packed, True)
    yield "fold", back, places


def _compare(kernels: Any, device: torch.device, every_type: bool) -> None:
    for what, got, wanted in _comparisons(kernels, device, every_type):
        if not ((got == wanted) | (got != got) & (wanted != wanted)).all():
            raise RuntimeError(f"it disagrees with stock PyTorch on {what}")


def run_apart(device: torch.device, comparison: Callable[[], object]) -> None:
    """A check reads results back, which ``torch.cuda.set_sync_debug_mode`` may forbid."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    with contextlib.ExitStack() as undo:
        if mode:
            torch.cuda.set_sync_debug_mode(0)
            undo.callback(torch.cuda.set_sync_debug_mode, mode)
        first_use.on_new_thread(comparison)


def check(kernels: Any, device: torch.device, every_type: bool = True) -> None:
    """Raise unless the kernels agree with stock. Otherwise the formulas take the types in turn."""
    run_apart(device, lambda: _compare(kernels, device, every_type))
