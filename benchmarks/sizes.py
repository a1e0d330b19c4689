"""Fused norms over a range of sizes, to find the size below which stock is faster."""

import copy
import functools

import torch
from torch import Tensor, nn

import safe_ops
from safe_ops._bench.tables import table_header, table_row

from .figures import race
from .layouts import LAYOUTS

_CHANNELS = 64
_PAIRS = {
    "batch norm and ReLU": lambda: nn.Sequential(nn.BatchNorm2d(_CHANNELS), nn.ReLU(True)),
    "group norm and SiLU": lambda: nn.Sequential(nn.GroupNorm(16, _CHANNELS), nn.SiLU()),
}
_SHAPES = (2, 4), (4, 7), (16, 14), (64, 14), (64, 28), (64, 56)  # The batch, and the width.


def _both_ways(model: nn.Module, x: Tensor) -> None:
    torch.autograd.grad(model(x), [x, *model.parameters()], x.detach())


def run(device: str, seconds: float, only: str) -> None:
    counts = [batch * _CHANNELS * width**2 for batch, width in _SHAPES]
    table_header("eager's time over fuse()'s, by elements", *map(str, counts), "stock wins up to")
    for name, make in _PAIRS.items():
        for layout_name, layout in LAYOUTS.items():
            if only not in (label := f"{name}, {layout_name}"):
                continue
            stock, speeds = make().to(device), []
            models = {"eager": stock, "ours": safe_ops.fuse(copy.deepcopy(stock))}
            for batch, width in _SHAPES:
                x = torch.randn(batch, _CHANNELS, width, width, device=device)
                x = x.contiguous(memory_format=layout).requires_grad_()
                rivals = {way: functools.partial(_both_ways, m, x) for way, m in models.items()}
                times = race(rivals, seconds / 3, device)
                speeds.append(times["eager"] / times["ours"])
            losses = [count for count, speed in zip(counts, speeds, strict=True) if speed < 1]
            table_row(label, *speeds, str(max(losses)) if losses else "none of these")
