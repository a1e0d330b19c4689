"""``memory_report()``: what a model keeps for backward, in each way that it can be run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from .. import _torch as internals
from .._fusion.norms import FUSED
from .._ops.marks import MARK
from .._patch import patching
from .convert import check_model, convert_layer, revert_layer
from .recompute import recorder
from .trial import Figures, measure

# How each way prepares a layer, what it patches, and whether it recomputes.
_WAYS = {
    "stock": (revert_layer, (), False),
    "convert()": (convert_layer, (), False),
    "recompute()": (revert_layer, (), True),
    "both": (convert_layer, (), True),
    'convert() + patch(ops="all")': (convert_layer, patching.ALL, False),
}
_MOST_LAYERS = 10


@dataclass(frozen=True)
class MemoryReport:
    """Bytes, by the name of each way. ``layers`` has the kept ones by layer, and then by way."""

    kept: dict[str, int]
    peak: dict[str, int | None]
    layers: dict[str, dict[str, int]] = field(repr=False)


def _measure_all(
    model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]
) -> dict[str, Figures]:
    layers = list(model.modules())
    before = [
        {key: vars(layer)[key] for key in (MARK, FUSED) if key in vars(layer)} for layer in layers
    ]
    figures = {}
    try:
        for way, (prepare, patched, recomputes) in _WAYS.items():
            for layer in layers:
                revert_layer(layer)
                prepare(layer)
            with internals.running_eagerly(), patching.exactly(patched):
                figures[way] = measure(model, inputs, keywords, recomputes=recomputes)
    finally:
        for layer, marks in zip(layers, before, strict=True):
            revert_layer(layer)
            vars(layer).update(marks)
    return figures


def _megabytes(size: int | None) -> str:
    return "-" if size is None else f"{size / 1e6:,.{1 if size >= 1e6 else 3}f}"


def _cells(size: int | None, stock: int | None) -> list[str]:
    return [_megabytes(size), f"{size / stock:.2f}" if stock and size is not None else "-"]


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for label, *cells in rows:
        print(label.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")


def _print(report: MemoryReport, model: nn.Module) -> None:
    kept, peak, layers = report.kept, report.peak, dict(model.named_modules())
    summary = [
        [way, *_cells(kept[way], kept["stock"]), *_cells(peak[way], peak["stock"])] for way in _WAYS
    ]
    _print_table([["MB", "kept", "share", "peak", "share"], *summary])
    ways = list(_WAYS)[:-1]
    largest = [
        [
            f"{name or 'model'} ({type(layers[name]).__name__})",
            *(_megabytes(sizes[way]) for way in ways),
        ]
        for name, sizes in list(report.layers.items())[:_MOST_LAYERS]
    ]
    if largest:
        print()
        _print_table([["MB kept by the largest layers", *ways], *largest])


def memory_report(model: nn.Module, *inputs: Any, **keyword_inputs: Any) -> MemoryReport:
    """Print and return what a model keeps for backward, and its peak, in each way to run it.

    It runs ``model(*inputs, **keyword_inputs)`` and a backward five times. The model, its
    buffers, attributes and gradients, the inputs, the random state, the patch and all compiled
    code are left as they were. The peak leaves out the weights and their gradients.

    >>> import torch
    >>> x = torch.ones(1000, 1000, requires_grad=True)
    >>> report = memory_report(nn.Sequential(nn.ReLU()), x)  # doctest: +ELLIPSIS
    MB                             kept  share  peak  share
    stock                           4.0   1.00 ...
    convert()                     0.125   0.03 ...
    >>> report.kept["stock"]
    4000000
    """
    check_model("memory_report", model)
    internals.require("memory_report")
    if any(nn.parameter.is_lazy(t) for t in (*model.parameters(), *model.buffers())):
        raise ValueError("memory_report: the model has lazy layers. Run it once first.")
    recorder()  # Its first use must not be measured.
    figures = _measure_all(model, inputs, keyword_inputs)
    stock = figures["stock"].kept
    names = sorted(
        sum((each.kept for each in figures.values()), Counter()), key=lambda name: -stock[name]
    )
    report = MemoryReport(
        {way: each.kept.total() for way, each in figures.items()},
        {way: each.peak for way, each in figures.items()},
        {name: {way: each.kept[name] for way, each in figures.items()} for name in names},
    )
    _print(report, model)
    return report
