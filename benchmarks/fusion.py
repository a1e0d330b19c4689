"""Training steps under ``fuse()``, beside eager, ``torch.compile`` and ``recompute()``."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torchvision
from torch import Tensor, nn

import safe_ops
from safe_ops._bench.tables import against, table_header, table_row
from safe_ops._bench.timing import Work, race
from safe_ops._memory.allocations import live_and_peak

from .layouts import LAYOUTS


class Row(NamedTuple):
    make: Callable[[], nn.Module]
    # The batch on a CPU, and the images' width. A GPU gets a batch eight times as large.
    shape: tuple[int, int]
    # Eager's time over ours, in those two layouts, with AVX-512.
    targets: tuple[float, float]
    autocasts: bool = False  # On a GPU, every row does.
    gpu_targets: tuple[float | None, float | None] = None, None


class _Denoiser(nn.Module):
    def __init__(self) -> None:
        import diffusers

        super().__init__()
        blocks = {"down_block_types": ["DownBlock2D"] * 3, "up_block_types": ["UpBlock2D"] * 3}
        self.unet = diffusers.UNet2DModel(
            block_out_channels=(64, 128, 128), add_attention=False, **blocks
        )

    def forward(self, x: Tensor) -> Any:
        return self.unet(x, 10).sample


def _instance_norms() -> nn.Module:
    """An encoder as medical U-Nets have, which halves the image whenever it doubles its width."""
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise((3, 32, 32, 64, 64, 128, 128)):
        convolution = nn.Conv2d(before, after, 3, 1 + (after == 2 * before), 1)
        layers += [convolution, nn.InstanceNorm2d(after, affine=True), nn.LeakyReLU(inplace=True)]
    return nn.Sequential(*layers)


def _frozen_resnet() -> nn.Module:
    model: Any = torchvision.models.resnet50(norm_layer=torchvision.ops.FrozenBatchNorm2d)
    for name, buffer in model.named_buffers():
        if name.endswith("bn3.weight"):  # Unnormalised residuals would overflow.
            buffer.fill_(0.2)
    return model


def _vision(name: str, *targets: float, on_gpu: float | None = None) -> Row:
    make = functools.partial(torchvision.models.get_model, name)
    return Row(make, (8, 224), (targets[0], targets[1]), False, (None, on_gpu))


ROWS = {
    "mobilenet_v2": _vision("mobilenet_v2", 1.30, 1.70),
    "efficientnet_b0": _vision("efficientnet_b0", 1.22, 1.40),
    "densenet121": _vision("densenet121", 1.19, 1.20),
    "resnet50": _vision("resnet50", 1.10, 1.08, on_gpu=1.2),
    "frozen ResNet-50": Row(_frozen_resnet, (8, 224), (1.10, 1.10)),
    "U-Net": Row(_Denoiser, (8, 64), (1.05, 1.05), gpu_targets=(1.15, 1.15)),
    "U-Net in bfloat16": Row(_Denoiser, (8, 64), (1.05, 1.5), True),
    "instance norms": Row(_instance_norms, (4, 192), (1.25, 1.45)),
}


_COMPILED = "mobilenet_v2", "U-Net", "instance norms"  # Each takes minutes to compile.


def _step(model: Any, x: Tensor, autocasts: bool, recomputes: bool = False) -> Work:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    forward = safe_ops.recompute(model.__call__) if recomputes else model

    def step() -> None:
        optimizer.zero_grad(set_to_none=False)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocasts or x.is_cuda):
            loss = forward(x).float().square().mean()
        loss.backward()
        optimizer.step()

    return step


def run(device: str, seconds: float, compiled: bool, only: str) -> dict[str, tuple[float, float]]:
    """Print the table, and return each row's speed and peak under ``fuse()``."""
    titles = "step", "eager, ms", "fuse() (target)", "torch.compile", "peak of fuse()"
    table_header(*titles, "peak of recompute()", "peak of both")
    figures = {}
    for name, row in ROWS.items():
        targets = row.targets if device == "cpu" else row.gpu_targets
        for (layout_name, layout), target in zip(LAYOUTS.items(), targets, strict=True):
            if only not in (label := f"{name}, {layout_name}"):
                continue
            batch, width = row.shape[0] * (1 if device == "cpu" else 8), row.shape[1]
            model = row.make().to(device, memory_format=layout)  # type: ignore[call-overload]
            x = torch.randn(batch, 3, width, width, device=device).contiguous(memory_format=layout)
            fused = safe_ops.fuse(copy.deepcopy(model))
            step = functools.partial(_step, x=x, autocasts=row.autocasts)
            rivals = {"eager": step(model), "ours": step(fused)}
            steps = [*rivals.values(), *(step(m, recomputes=True) for m in (model, fused))]
            if compiled and name in _COMPILED:
                torch.compiler.reset()
                rivals["compiled"] = step(torch.compile(copy.deepcopy(model)))
            times = race(rivals, 5 * seconds, device)
            speed = {way: times["eager"] / time for way, time in times.items()}
            stock, *peaks = (live_and_peak(work, device)[1] for work in steps)
            figures[label] = speed["ours"], peaks[0] / stock
            table_row(
                label,
                f"{times['eager'] * 1e3:.0f}",
                against(speed["ours"], target, at_least=True),
                speed.get("compiled"),
                *(peak / stock for peak in peaks),
            )
    return figures
