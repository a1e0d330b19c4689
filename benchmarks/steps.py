"""A training step of whole models: stock's time over ours."""

import contextlib
import copy
from collections.abc import Callable

import torch
import torchvision
from torch import Tensor, nn

import safe_ops
from safe_ops._bench.tables import table_header, table_row
from safe_ops._bench.timing import Work

from .figures import race

Context = Callable[[], contextlib.AbstractContextManager[object]]


def training_step(model: nn.Module, x: Tensor, context: Context = contextlib.nullcontext) -> Work:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained or [x], lr=1e-4)

    def step() -> None:
        with context():
            optimizer.zero_grad()
            out = model(x)
            (out[0] if isinstance(out, tuple) else out).square().mean().backward()
            optimizer.step()

    return step


def run(device: str, seconds: float, only: str) -> None:
    table_header("step, 8x3x128x128", "stock, ms", "patch()", "convert()", 'patch(ops="all")')
    for name, variant in [
        ("resnet18", ""),
        ("resnet18", "channels-last"),
        ("resnet18", "frozen"),
        ("squeezenet1_1", ""),
        ("mobilenet_v2", ""),
        ("vgg11", "features"),
    ]:
        label = f"{name} {variant}".strip()
        if only not in label:
            continue
        model = torchvision.models.get_model(name).to(device)
        x = torch.randn(8, 3, 128, 128, device=device, requires_grad=variant == "frozen")
        if variant == "channels-last":
            model, x = (t.to(memory_format=torch.channels_last) for t in (model, x))
        if variant == "frozen":
            model.requires_grad_(False).eval()
        if variant == "features":
            model = model.features
        times = race(
            {
                "stock": training_step(copy.deepcopy(model), x),
                "patch": training_step(copy.deepcopy(model), x, safe_ops.patch),
                "convert": training_step(safe_ops.convert(copy.deepcopy(model)), x),
                "all": training_step(model, x, lambda: safe_ops.patch(ops="all")),
            },
            10 * seconds,
            device,
        )
        stock = times.pop("stock")
        table_row(label, stock * 1e3, *(stock / time for time in times.values()))
