"""The ``torch`` backend: the kernels in plain PyTorch, for any device."""

import torch
from torch import Tensor

from .._torch.stock import max_pool2d, rectify
from . import vectorised
from .formulas import FORMULAS
from .interface import Window


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)


def pack(flags: Tensor, invert: bool, mask: Tensor) -> None:
    padded = flags.new_zeros(mask.numel() * 8)
    torch.logical_not(flags, out=padded[: flags.numel()])
    if not invert:
        padded[: flags.numel()].logical_not_()
    mask.copy_(vectorised.packed(padded))


def unpack(mask: Tensor, count: int) -> Tensor:
    return (mask[:, None] >> _shifts(mask) & 1).view(-1)[:count].bool()


def widen(x: Tensor) -> Tensor:
    """Stock computes on 16-bit types in float32, and rounds once."""
    return x.float() if x.element_size() == 2 else x


def map(
    formula: str,
    a: float,
    b: float,
    x: Tensor,
    other: Tensor | None,
    repeat: int,
    out: Tensor,
    mask: Tensor | None,
) -> None:
    row, form = FORMULAS[formula], vectorised.FORMS.get(formula) if x.is_cpu else None
    wide = x if form and formula in vectorised.EXACT else widen(x)
    # In place, out is written last, so that running out of memory loses nothing.
    result = target = torch.empty_like(wide) if wide is not x or out is x else out
    if other is not None:
        wide, target = (t.view(-1, other.numel(), repeat) for t in (wide, result))
        other = widen(other)[:, None]
    gate = mask if row.gate else None
    bits: Tensor | None
    if not form:
        result, bits = row.apply(wide, other, a, b, gate if gate is None else unpack(gate, len(x)))
    elif gate is None:
        bits = form(wide, other, a, b, None, target)
    else:
        gate = vectorised.gate_of(gate, target)
        bits = form(wide, other, a, b, gate, target)
    if row.activation and mask is not None and bits is not None:
        mask.copy_(vectorised.packed(bits if other is None else bits.view(-1)))
    if result is not out:
        out.copy_(result.view(-1))


def argmax(x: Tensor, index: Tensor) -> None:
    k = index.size(1)
    if k == 1:
        torch.argmax(x, 1, keepdim=True, out=index)
    elif x.is_cpu and k < x.size(1):  # topk is faster than sorting, but settles ties as it likes.
        values, places = x.topk(k + 1, 1)
        outer, inner = (values[:, k - 1] > values[:, k]).logical_not().nonzero(as_tuple=True)
        index.copy_(places[:, :k])
        index[outer, :, inner] = x[outer, :, inner].argsort(dim=1, descending=True, stable=True)[
            :, :k
        ]
    else:  # A GPU's sort puts a negative NaN last.
        index.copy_(
            x.masked_fill(x.isnan(), torch.nan).argsort(dim=1, descending=True, stable=True)[:, :k]
        )


def put(out: Tensor, index: Tensor, value: float) -> None:
    inside = index.clamp(0, out.size(1) - 1)
    if index.size(1) > 1 and not (index.is_cpu and torch.equal(inside, index)):
        for entries in index.split(1, 1):  # A clamped entry must not undo another's write.
            put(out, entries, value)
    else:
        out.scatter_(1, inside, out.gather(1, inside).masked_fill(inside == index, value))


def _corners(places: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """The top row and the left column of each window."""
    _, stride, padding, _ = window
    top, left = (
        torch.arange(places.size(d + 1), device=places.device) * stride[d] - padding[d]
        for d in (0, 1)
    )
    return top[:, None, None], left[:, None]


def pool(x: Tensor, window: Window, relu: bool, out: Tensor, places: Tensor) -> None:
    kernel, stride, padding, dilation = window
    images = (rectify(x) if relu else x).permute(0, 3, 1, 2)
    best, index = (  # ceil_mode only adds windows, and out says how many are wanted.
        t.permute(0, 2, 3, 1)[:, : out.size(1), : out.size(2)]
        for t in max_pool2d(images, kernel, stride, padding, dilation, True, True)
    )
    top, left = _corners(places, window)
    down, across = index // x.size(2) - top, index % x.size(2) - left
    place = down // dilation[0] * kernel[1] + across // dilation[1]
    # Where nothing beats -inf, CUDA's channels-last kernel names element 0 of the image.
    first = -(top.clamp(max=0) // dilation[0]) * kernel[1] - left.clamp(max=0) // dilation[1]
    place = place.where(best != -torch.inf, first)
    out.copy_(best)
    places.copy_(place.masked_fill(best <= 0, kernel[0] * kernel[1]) if relu else place)


def unpooled(grad: Tensor, places: Tensor, window: Window, height: int, width: int) -> Tensor:
    """What unpool writes, from ops that autograd and vmap can see through."""
    kernel, _, _, dilation = window
    top, left = _corners(places, window)
    place = places.long()
    row = top + place // kernel[1] * dilation[0]
    column = left + place % kernel[1] * dilation[1]
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    inside &= place < kernel[0] * kernel[1]
    planes, _, _, channels = grad.shape
    index = torch.where(inside, row * width + column, 0).reshape(planes, -1, channels)
    passed = torch.where(inside, grad, 0).reshape(planes, -1, channels)
    sums = grad.new_zeros(planes, height * width, channels).scatter_add(1, index, passed)
    return sums.view(planes, height, width, channels)


def unpool(grad: Tensor, places: Tensor, window: Window, out: Tensor) -> None:
    out.copy_(unpooled(grad, places, window, out.size(1), out.size(2)))


def fold(places: Tensor, bits: int, packed: Tensor, unfolds: bool) -> None:
    for number, row in enumerate(places.split(packed.numel())):
        part = packed[: row.numel()]
        if unfolds:
            torch.bitwise_and(part >> number * bits, (1 << bits) - 1, out=row)
        elif number:
            part.add_(row, alpha=1 << number * bits)
        else:
            part.copy_(row)
