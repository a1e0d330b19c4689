"""The ``triton`` backend: launches the kernels of triton_kernels.py."""

import struct
from typing import Any

import torch
from torch import Tensor

from . import reference
from . import triton_kernels as kernels
from .formulas import FORMULAS

_BYTES = 128  # Of mask for each program: eight elements for each of its threads.
argmax, put = reference.argmax, reference.put  # Stock's ops serve the one-hots.
# A fused multiply-add rounds once, where stock rounds twice.
OPTIONS = {"enable_fp_fusion": False}


def launch(kernel: Any, work: int, per_program: int, *arguments: Any) -> None:
    if not work:
        return
    passed = [
        a.view(torch.int16) if isinstance(a, Tensor) and a.dtype == torch.bfloat16 else a
        for a in arguments
    ]
    start(kernel, ((work + per_program - 1) // per_program,), passed)


def start(kernel: Any, grid: tuple[int], arguments: list[Any]) -> None:
    with torch.cuda.device_of(arguments[0]):  # This does nothing for a CPU tensor.
        kernel[grid](*arguments, **OPTIONS)


def _bits(value: float) -> int:
    return int(struct.unpack("q", struct.pack("d", value))[0])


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
    row, count = FORMULAS[formula], x.numel()
    period = 1 if other is None else other.numel()
    operand = "none" if other is None else "same" if period == count else "broadcast"
    tensors = x, x if other is None else other, out, x if mask is None else mask
    numbers = count, repeat, period, _bits(a), _bits(b)
    writes = row.activation and mask is not None
    traits = kernels.compiled(row.expression), row.gate is not None, writes, operand
    launch(kernels.map_kernel, count, _BYTES * 8, *tensors, *numbers, *traits, _BYTES)


def pack(flags: Tensor, invert: bool, mask: Tensor) -> None:
    count, bytes_ = flags.numel(), flags.view(torch.uint8)
    launch(kernels.pack_kernel, count, _BYTES * 16, bytes_, mask, count, int(invert), _BYTES * 2)
