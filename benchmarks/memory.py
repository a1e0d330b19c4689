"""Bytes kept for backward, and a step's peak, as shares of stock's."""

import contextlib
import copy
from collections.abc import Iterator

import torch
import torchvision
import transformers
from torch import Tensor, nn

import safe_ops
from safe_ops._bench.tables import table_header, table_row
from safe_ops._memory.allocations import live_and_peak

from .steps import Context


def _models() -> Iterator[tuple[str, nn.Module, Tensor, float | None]]:
    images, get = torch.randn(2, 3, 224, 224), torchvision.models.get_model
    targets = {
        "vgg16": 0.55,
        "squeezenet1_1": 0.35,
        "mobilenet_v2": 0.71,
        "resnet18": 0.81,
        "resnet50": 0.96,
    }
    for name, target in targets.items():
        yield name, get(name), images, target
    source = images.clone().requires_grad_()
    yield (
        "vgg19 features, frozen",
        get("vgg19").features.requires_grad_(False).eval(),
        source,
        0.04,
    )
    yield "resnet50, frozen", get("resnet50").requires_grad_(False).eval(), source, 0.02
    for name in ("efficientnet_b0", "vit_b_16"):
        yield name, get(name), images, None
    gpt2 = transformers.GPT2Model(transformers.GPT2Config(use_cache=False))
    yield "GPT-2, 2x128 tokens", gpt2, torch.randint(50257, (2, 128)), None


def _measure(
    model: nn.Module, x: Tensor, context: Context = contextlib.nullcontext
) -> tuple[int, int]:
    def loss() -> Tensor:
        out = model(x)
        return getattr(out, "last_hidden_state", out).sum()

    leaves = [tensor for tensor in (x, *model.parameters()) if tensor.requires_grad]
    with context():
        kept, _ = live_and_peak(loss)
        _, peak = live_and_peak(lambda: torch.autograd.grad(loss(), leaves))
    return kept, peak


def _peer(model: nn.Module, x: Tensor, stock: int) -> float | str:
    try:
        from memsave_torch.nn import convert_to_memory_saving
    except ImportError:
        return "not installed"
    try:
        converted = convert_to_memory_saving(copy.deepcopy(model)).train(model.training)
        for theirs, ours in zip(converted.parameters(), model.parameters(), strict=True):
            theirs.requires_grad_(ours.requires_grad)
        return _measure(converted, x)[0] / stock
    except Exception as error:
        return f"fails ({type(error).__name__})"


def run(only: str) -> dict[str, dict[str, float]]:
    """Print the table, and return each way's share of stock's bytes, by model."""
    table_header(
        "model",
        "stock, MB",
        "convert()",
        "target",
        'and patch(ops="all")',
        "memsave_torch",
        "stock's peak, MB",
        "peak after convert()",
    )
    shares = {}
    for label, model, x, target in _models():
        if only not in label:
            continue
        stock, stock_peak = _measure(model, x)
        peer = _peer(model, x, stock)
        kept, peak = _measure(safe_ops.convert(model), x)
        patched, _ = _measure(model, x, lambda: safe_ops.patch(ops="all"))
        goal = target and f"{target}{' MISSED' * (kept / stock > target)}"
        cells = [
            f"{share:.3f}" if isinstance(share, float) else share
            for share in (kept / stock, patched / stock, peer)
        ]
        table_row(
            label,
            f"{stock / 1e6:.0f}",
            cells[0],
            goal,
            *cells[1:],
            f"{stock_peak / 1e6:.0f}",
            peak / stock_peak,
        )
        shares[label] = {"convert()": kept / stock} | (
            {"memsave_torch": peer} if isinstance(peer, float) else {}
        )
    return shares
