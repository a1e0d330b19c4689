"""Training steps under ``fuse()`` and our backend, beside eager and the default compiler."""

import copy
import functools
import importlib.util
import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torchvision
from torch import Tensor, nn

import safe_ops
from safe_ops._backend import compile_graph  # By name, it would have to be installed.
from safe_ops._bench.tables import table_header, table_row
from safe_ops._bench.timing import Work
from safe_ops._memory.allocations import live_and_peak

from .figures import against, race
from .layouts import LAYOUTS


class Row(NamedTuple):
    make: Callable[[], nn.Module]
    # The batch and the images' width.
    on_cpu: tuple[int, int]
    on_gpu: tuple[int, int] | None
    autocasts: bool = False  # On a GPU, every row does.


class _Unit(nn.Module):
    """A convolution, a norm and SiLU as attributes, as detectors write them."""

    def __init__(self, before: int, after: int, size: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
        self.norm, self.act = nn.BatchNorm2d(after), nn.SiLU(True)

    def forward(self, x: Tensor) -> Any:
        return self.act(self.norm(self.conv(x)))


class _Stage(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = _Unit(width, width), _Unit(3 * width // 2, width)
        self.inner = nn.Sequential(*(_Unit(width // 2, width // 2, 3) for _ in range(2)))

    def forward(self, x: Tensor) -> Any:
        a, b = self.first(x).chunk(2, 1)
        return self.last(torch.cat([a, b, b + self.inner(b)], 1))


def _detector() -> nn.Module:
    widths = itertools.pairwise((32, 64, 128, 256, 512))
    stages = (layer for a, b in widths for layer in (_Unit(a, b, 3, 2), _Stage(b)))
    return nn.Sequential(_Unit(3, 32, 3, 2), *stages)


class _Denoiser(nn.Module):
    def __init__(self, width: int) -> None:
        import diffusers

        super().__init__()
        blocks = {"down_block_types": ["DownBlock2D"] * 3, "up_block_types": ["UpBlock2D"] * 3}
        self.unet = diffusers.UNet2DModel(
            block_out_channels=(width, 2 * width, 2 * width), add_attention=False, **blocks
        )

    def forward(self, x: Tensor) -> Any:
        return self.unet(x, x.new_ones(len(x))).sample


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


def _vision(name: str, batch_on_gpu: int = 256) -> Row:
    return Row(functools.partial(torchvision.models.get_model, name), (8, 224), (batch_on_gpu, 224))


ROWS = {
    "resnet50": _vision("resnet50"),
    "mobilenet_v2": _vision("mobilenet_v2"),
    "efficientnet_b0": _vision("efficientnet_b0"),
    "densenet121": _vision("densenet121", 128),
    "detector": Row(_detector, (4, 320), (64, 640)),
    "frozen ResNet-50": Row(_frozen_resnet, (8, 224), (16, 800)),
    "U-Net": Row(functools.partial(_Denoiser, 128), (2, 64), (64, 64)),
    "U-Net in bfloat16": Row(functools.partial(_Denoiser, 64), (8, 64), None, True),
    "instance norms": Row(_instance_norms, (4, 192), (32, 384)),
}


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


def _first_step(step: Work, x: Tensor) -> float:
    start = time.perf_counter()
    step()
    x.sum().item()  # A GPU must have finished.
    return time.perf_counter() - start


def _row(row: Row, x: Tensor, layout: Any, seconds: float, compiled: bool) -> list[Any]:
    model = row.make().to(x.device, memory_format=layout)  # type: ignore[call-overload]
    step = functools.partial(_step, x=x, autocasts=row.autocasts)
    torch.compiler.reset()
    ours = torch.compile(copy.deepcopy(model), backend=compile_graph)
    rivals = {"eager": step(model), "fuse": step(safe_ops.fuse(copy.deepcopy(model)))}
    for work in rivals.values():  # The libraries and our kernels load now.
        work()
    rivals |= {"ours": step(ours), "lean": step(ours, recomputes=True)}
    if compiled:
        rivals["default"] = step(torch.compile(copy.deepcopy(model)))
    first = {way: _first_step(rivals[way], x) for way in ("ours", "default") if way in rivals}
    times = race(rivals, 5 * seconds, x.device)
    speed = {way: times["eager"] / taken for way, taken in times.items()}
    peaks = {way: live_and_peak(work, x.device.type)[1] for way, work in rivals.items()}
    peak = {way: each / peaks["eager"] for way, each in peaks.items()}
    least = speed.get("default") if x.is_cuda else speed["fuse"]
    return [
        f"{times['eager'] * 1e3:.0f}",
        *(f"{speed[w]:.2f}, {peak[w]:.2f}" if w in speed else None for w in ("fuse", "default")),
        f"{against(speed['ours'], least and round(least, 2), at_least=True)}, {peak['ours']:.2f}",
        f"{against(speed['lean'], 1, at_least=True)}, {against(peak['lean'], 0.5)}",
        first.get("default"),
        against(first["ours"], 3),
    ]


def run(device: str, seconds: float, compiled: bool, only: str, is_tiny: bool) -> None:
    ways = "fuse()", "default compiler", "our backend (target)", "with recompute() (targets)"
    firsts = "first step, s: default compiler", "our backend (target)"
    table_header("step: speed, peak", "eager, ms", *ways, *firsts)
    for (name, row), (layout_name, layout) in itertools.product(ROWS.items(), LAYOUTS.items()):
        size = row.on_cpu if device == "cpu" else row.on_gpu
        if only not in (label := f"{name}, {layout_name}") or size is None:
            continue
        if "U-Net" in name and not importlib.util.find_spec("diffusers"):
            table_row(label, "not run: it needs diffusers")
            continue
        batch, width = (2, 32) if is_tiny else size
        x = torch.randn(batch, 3, width, width, device=device).contiguous(memory_format=layout)
        table_row(label, *_row(row, x, layout, seconds, compiled))
