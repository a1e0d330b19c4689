"""Training steps under ``fuse()``, beside eager, ``torch.compile`` and ``recompute()``."""

import copy
import functools
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

import safe_ops
from safe_ops._bench.tables import against, table_header, table_row
from safe_ops._bench.timing import Work, race
from safe_ops._memory.allocations import live_and_peak

LAYOUTS = {"channels-first": torch.contiguous_format, "channels-last": torch.channels_last}
# The targets are eager's time over ours, in those two layouts, with AVX-512.
_MODELS = {
    "mobilenet_v2": (1.30, 1.70),
    "efficientnet_b0": (1.22, 1.40),
    "densenet121": (1.19, 1.20),
    "resnet50": (1.10, 1.08),
}


def _step(model: Any, x: Tensor, recomputes: bool = False) -> Work:
    """On a GPU the forward runs under autocast."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    forward = safe_ops.recompute(model.__call__) if recomputes else model

    def step() -> None:
        optimizer.zero_grad(set_to_none=False)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.is_cuda):
            loss = forward(x).float().square().mean()
        loss.backward()
        optimizer.step()

    return step


def run(device: str, seconds: float, compiled: bool, only: str) -> None:
    batch = 8 if device == "cpu" else 64
    table_header(
        f"step, {batch}x3x224x224",
        "eager, ms",
        "fuse() (target)",
        "torch.compile",
        "peak of fuse()",
        "recompute(): peak, speed",
        "both: peak, speed",
    )
    for name, targets in _MODELS.items():
        for (layout_name, layout), target in zip(LAYOUTS.items(), targets, strict=True):
            if only not in (label := f"{name}, {layout_name}"):
                continue
            model: nn.Module = torchvision.models.get_model(name).to(device, memory_format=layout)
            x = torch.randn(batch, 3, 224, 224, device=device).contiguous(memory_format=layout)
            fused, step = safe_ops.fuse(copy.deepcopy(model)), functools.partial(_step, x=x)
            steps = {"eager": step(model), "ours": step(fused)}
            steps |= {
                "recompute": step(model, recomputes=True),
                "both": step(fused, recomputes=True),
            }
            rivals = dict(steps)
            if compiled:
                torch.compiler.reset()
                rivals["compiled"] = step(torch.compile(copy.deepcopy(model)))
            times = race(rivals, 5 * seconds, device)
            speed = {way: times["eager"] / time for way, time in times.items()}
            peaks = {way: live_and_peak(work, device)[1] for way, work in steps.items()}
            peak = {way: size / peaks["eager"] for way, size in peaks.items()}
            table_row(
                label,
                f"{times['eager'] * 1e3:.0f}",
                against(speed["ours"], target if device == "cpu" else None, at_least=True),
                speed.get("compiled"),
                peak["ours"],
                *(f"{peak[way]:.2f}, {speed[way]:.2f}" for way in ("recompute", "both")),
            )
