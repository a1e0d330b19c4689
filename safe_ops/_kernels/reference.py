"""The ``torch`` backend: the kernels in plain PyTorch, for any device.

Every backend has these four, which csrc/kernels/kernels.h specifies. The native ones also have max
pooling and the fused norms.
"""

import functools

import torch
from torch import Tensor

from .formulas import FORMULAS

# Multiplying eight bytes of 0 or 1 by this gathers them in the top byte, the first lowest.
_GATHER = 0x0102040810204080


_ranked = functools.partial(torch.argsort, dim=1, descending=True, stable=True)


def pack(flags: Tensor, invert: bool, mask: Tensor) -> None:
    padded = flags.new_zeros(mask.numel() * 8)
    torch.logical_not(flags, out=padded[: flags.numel()])
    if not invert:
        padded[: flags.numel()].logical_not_()
    mask.copy_(padded.view(torch.int64).mul_(_GATHER).bitwise_right_shift_(56))


def unpack(mask: Tensor, count: int) -> Tensor:
    shifts = torch.arange(8, dtype=torch.uint8, device=mask.device)
    return (mask[:, None] >> shifts & 1).view(-1)[:count].bool()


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
    row, wide = FORMULAS[formula], widen(x)
    gate = unpack(mask, len(x)) if row.gate and mask is not None else None
    if other is not None:
        wide, other = wide.view(-1, other.numel(), repeat), widen(other)[:, None]
    result, bits = row.apply(wide, other, a, b, gate)
    if formula == "hardtanh" and x.is_cpu:  # Stock's flushes denormals, if torch is set to.
        result = row.stock(wide, wide, a, b, bits)
    if row.activation and mask is not None:
        pack(bits.view(-1), False, mask)
    out.copy_(result.view(-1))  # This comes last, so that running out of memory loses nothing.


def argmax(x: Tensor, index: Tensor) -> None:
    k = index.size(1)
    if k == 1:
        torch.argmax(x, 1, keepdim=True, out=index)
    elif x.is_cpu and k < x.size(1):  # topk is faster than sorting, but settles ties as it likes.
        values, places = x.topk(k + 1, 1)
        outer, inner = (values[:, k - 1] > values[:, k]).logical_not().nonzero(as_tuple=True)
        index.copy_(places[:, :k])
        index[outer, :, inner] = _ranked(x[outer, :, inner])[:, :k]
    else:  # A GPU's sort puts a negative NaN last.
        index.copy_(_ranked(x.masked_fill(x.isnan(), torch.nan))[:, :k])


def put(out: Tensor, index: Tensor, value: float) -> None:
    inside = index.clamp(0, out.size(1) - 1)
    if index.size(1) > 1 and not (index.is_cpu and torch.equal(inside, index)):
        for entries in index.split(1, 1):  # A clamped entry must not undo another's write.
            put(out, entries, value)
    else:
        out.scatter_(1, inside, out.gather(1, inside).masked_fill(inside == index, value))
