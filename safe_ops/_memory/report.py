"""``memory_report()``: what a step needs in each way that a model can be run, and which to use."""

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from .. import _torch as internals
from .._fusion import calls
from .._fusion.norms import FUSED, fuse_layer
from .._ops.marks import MARK
from .._patch import patching
from . import checkpointing, summary, unfused
from .convert import check_model, convert_layer, revert_layer
from .recompute import recorder
from .trial import Figures, Trial, Way, is_checkpointing_harmless

# The simplest come first. Of two that are about as good, the earlier is recommended.
_WAYS = {
    "stock": Way(),
    "convert()": Way(convert_layer),
    "recompute()": Way(recomputes=True),
    "both": Way(convert_layer, recomputes=True),
    'convert() + patch(ops="all")': Way(convert_layer, patches=True),
    "fuse()": Way(fuse_layer),
    "fuse() + recompute()": Way(fuse_layer, recomputes=True),
    'backend="safe_ops"': Way(compiles=True),
    'backend="safe_ops" + recompute()': Way(compiles=True, recomputes=True),
    "checkpointing": Way(checkpoints=True),
    "checkpointing + recompute()": Way(recomputes=True, checkpoints=True),
}
_QUIET_SECONDS = 2


@dataclass(frozen=True)
class MemoryReport:
    """Figures by the name of each way. ``layers`` has the kept bytes by layer, and then by way."""

    kept: dict[str, int]
    peak: dict[str, int | None]
    layers: dict[str, dict[str, int]] = field(repr=False)
    seconds: dict[str, float | None]
    recommended: str
    code: str
    norms: dict[str, str | None] = field(repr=False)
    channels_last_seconds: float | None


def _compiling_code(model: nn.Module) -> str:
    """An older torch's method does nothing for a class of torch's own, such as Sequential."""
    if type(model).forward.__module__.startswith("torch.") and internals.is_older_than("2.16"):
        return 'import torch\nmodel = torch.compile(model, backend="safe_ops")'
    return 'model.compile(backend="safe_ops")'


def _code(way: Way, model: nn.Module) -> str:
    lines = [
        way.recomputes and "safe_ops.recompute().start()",
        way.patches and 'safe_ops.patch(ops="all")',
        way.mark and f"safe_ops.{'fuse' if way.mark is fuse_layer else 'convert'}(model)",
        way.compiles and _compiling_code(model),
        way.checkpoints and checkpointing.code_for(model),
    ]
    code = "\n".join(line for line in lines if isinstance(line, str))
    return "import safe_ops\n" * ("safe_ops." in code) + code


@contextlib.contextmanager
def _switched_on(way: Way, model: nn.Module) -> Iterator[None]:
    layers = list(model.modules())
    before = [{key: vars(m)[key] for key in (MARK, FUSED) if key in vars(m)} for m in layers]
    try:
        for layer in layers:
            revert_layer(layer)
            (way.mark or revert_layer)(layer)
        with patching.exactly(patching.ALL if way.patches else ()):
            yield
    finally:
        for layer, marks in zip(layers, before, strict=True):
            revert_layer(layer)
            vars(layer).update(marks)


def _measure_all(
    model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[dict[str, Figures], dict[str, str | None]]:
    """The figures of each way, and for each norm the reason why it did not run fused, or None."""
    figures, norms, start = {}, dict[str, str | None](), time.monotonic()
    with _switched_on(_WAYS["fuse()"], model):
        has_norms = any(FUSED in vars(layer) for layer in model.modules())
    for name, way in _WAYS.items():
        is_needless = (way.compiles or way.mark is fuse_layer) and not has_norms
        with _switched_on(way, model), calls.recording() as records:
            if not (is_needless or (way.checkpoints and not checkpointing.is_possible(model))):
                if time.monotonic() - start > _QUIET_SECONDS:
                    print(f"memory_report: measuring {name}", file=sys.stderr, flush=True)
                # Not every model can be traced, nor every block run twice.
                with contextlib.suppress(*[Exception] * (way.checkpoints or way.compiles)):
                    figures[name] = Trial(model, inputs, keywords, way).measure(is_timed=True)
            if name == "fuse()":
                norms = unfused.reasons(model, records)
    return figures, norms


def _best(figures: dict[str, Figures]) -> str:
    """The simplest of the ways whose peak is near the lowest, unless it is slower beyond noise."""
    ran = {way: (each.peak, each.seconds or 0) for way, each in figures.items() if each.peak}
    lowest = min((peak for peak, _ in ran.values()), default=0)
    lean = {way: seconds for way, (peak, seconds) in ran.items() if peak <= 1.15 * lowest}
    quick = (way for way, seconds in lean.items() if seconds <= 1.5 * min(lean.values()) + 0.01)
    return next(quick, "stock")


def _advice(report: MemoryReport) -> str:
    way, peak, seconds = report.recommended, report.peak, report.seconds
    if peak[way] is None:
        return "No peak could be measured, so there is nothing to recommend."
    if way == "stock":
        return "Leave the model as it is, since no way lowers its peak by much."
    name = "convert() and recompute()" if way == "both" else way
    gain = "lets its backward run"
    if peak["stock"] and seconds["stock"]:
        shares = (peak[way] or 0) / peak["stock"], (seconds[way] or 0) / seconds["stock"]
        gain = "takes {:.2f} of stock's peak and {:.2f} of its time".format(*shares)
    return f"Use {name}, which {gain}:\n\n" + "\n".join(
        f"    {line}" for line in report.code.splitlines()
    )


def memory_report(model: nn.Module, *inputs: Any, **keyword_inputs: Any) -> MemoryReport:
    """Print and return a step's memory and time in each way to run it, and recommend one.

    It runs ``model(*inputs, **keyword_inputs)`` and a backward, a few times for each way. If the
    only input is callable, it is your own step: it is called with the model, and gives the loss.
    The model, its state, the inputs, the random state and the patch are left as they were.

    >>> import torch
    >>> x = torch.ones(1000, 1000, requires_grad=True)
    >>> report = memory_report(nn.Sequential(nn.ReLU()), x)  # doctest: +ELLIPSIS
    way                           kept, MB  share  peak, MB  share  time, ms  share
    stock                              4.0   1.00 ...
    convert()                        0.125   0.03 ...
    >>> report.kept["stock"]
    4000000
    """
    check_model("memory_report", model)
    internals.require("memory_report")
    if any(nn.parameter.is_lazy(t) for t in (*model.parameters(), *model.buffers())):
        raise ValueError("memory_report: the model has lazy layers. Run it once first.")
    recorder()  # Its first use must not be measured.
    figures, norms = _measure_all(model, inputs, keyword_inputs)
    harmful = {way for way in figures if _WAYS[way].checkpoints}
    if harmful and is_checkpointing_harmless(model, inputs, keyword_inputs):
        harmful = set()
    stock = figures["stock"].kept
    best = _best({way: each for way, each in figures.items() if way not in harmful})
    with _switched_on(_WAYS[best], model):
        channels_last = Trial(model, inputs, keyword_inputs, _WAYS[best]).time_in_channels_last()
    names = sorted(
        {name for each in figures.values() for name in each.kept}, key=lambda n: (-stock[n], n)
    )
    report = MemoryReport(
        {way: each.kept.total() for way, each in figures.items()},
        {way: each.peak for way, each in figures.items()},
        {name: {way: each.kept[name] for way, each in figures.items()} for name in names},
        {way: each.seconds for way, each in figures.items()},
        best,
        _code(_WAYS[best], model),
        norms,
        channels_last,
    )
    summary.print_ways(figures)
    summary.print_weights(model)
    shown = [w for w in figures if w in ("stock", "recompute()", best) and not _WAYS[w].compiles]
    summary.print_layers({way: figures[way] for way in shown}, model)
    summary.print_norms(norms)
    if harmful:
        print(
            "\nCheckpointing is not recommended. Running this model's blocks twice changes its "
            "gradients or its state, such as the running statistics of a batch norm."
        )
    print(f"\n{_advice(report)}")
    summary.print_layout(channels_last, report.seconds[best])
    return report
