"""What the guards cost on a training step in which nothing is overwritten."""

import contextlib
import copy
from collections.abc import Iterator

import torch
import torchvision
from torch import Tensor, nn
from torch.autograd.graph import allow_mutation_on_saved_tensors

import safe_ops
from safe_ops._bench.tables import table_header, table_row
from safe_ops._memory.allocations import live_and_peak

from .figures import race
from .steps import Context, training_step


def _models() -> Iterator[tuple[str, nn.Module, Tensor]]:
    layers = [layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.ReLU())]
    yield ("8 x Linear(64, 64) and ReLU, batch 32", nn.Sequential(*layers), torch.randn(32, 64))
    encoder = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    yield "transformer encoder layer, 8x128x256", encoder, torch.randn(8, 128, 256)
    yield ("resnet18, 8x3x128x128", torchvision.models.resnet18(), torch.randn(8, 3, 128, 128))
    yield "LSTM(128, 256, 2), 50x16x128", nn.LSTM(128, 256, 2), torch.randn(50, 16, 128)


def _kept(model: nn.Module, x: Tensor, context: Context) -> int:
    def forward() -> Tensor:
        with context():
            out = model(x)
        return (out[0] if isinstance(out, tuple) else out).sum()

    return live_and_peak(forward)[0]


def run(device: str, seconds: float, only: str) -> None:
    contexts: dict[str, Context] = {
        "stock": contextlib.nullcontext,
        f"protect(), {safe_ops.active_backend('cpu')} backend": safe_ops.protect,
        "allow_mutation_on_saved_tensors": allow_mutation_on_saved_tensors,
        "diagnose()": safe_ops.diagnose,
        "anomaly mode": lambda: torch.autograd.set_detect_anomaly(True, check_nan=False),
    }
    table_header("model", "stock, ms", *list(contexts)[1:], "bytes kept by protect()")
    for label, model, x in _models():
        if only not in label:
            continue
        kept = _kept(model, x, safe_ops.protect) / _kept(model, x, contextlib.nullcontext)
        model, x = model.to(device), x.to(device)
        steps = {name: training_step(copy.deepcopy(model), x, c) for name, c in contexts.items()}
        times = race(steps, 8 * seconds, device)
        stock = times.pop("stock")
        table_row(label, stock * 1e3, *(time / stock for time in times.values()), f"{kept:.3f}")
