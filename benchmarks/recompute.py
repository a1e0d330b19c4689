"""``recompute()`` beside gradient checkpointing: peak memory against time."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import safe_ops
from safe_ops._bench.tables import table_header, table_row
from safe_ops._bench.timing import Work
from safe_ops._memory.allocations import live_and_peak

from .figures import against, race
from .models import TASKS, Task
from .steps import Context


@contextlib.contextmanager
def _checkpointed(task: Task) -> Iterator[None]:
    def forward(block: nn.Module, *args: Any, **kwargs: Any) -> object:
        # DenseNet passes a list that it goes on appending to.
        fixed = [list(value) if isinstance(value, list) else value for value in args]
        return checkpoint(type(block).forward, block, *fixed, use_reentrant=False, **kwargs)

    for block in task.blocks:
        block.forward = functools.partial(forward, block)
    yield
    for block in task.blocks:
        del block.forward


@contextlib.contextmanager
def _converted(task: Task, context: Context) -> Iterator[None]:
    safe_ops.convert(task.model)
    with context():
        yield
    safe_ops.revert(task.model)


def _step(task: Task, context: Context) -> Work:
    def step() -> None:
        with context():
            task.loss().backward()

    return step


def _host_time(device: str, seconds: float) -> None:
    """On tensors this small, all the time is the host's."""
    layers = [m for _ in range(32) for m in (nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU())]
    model, x = nn.Sequential(*layers).to(device), torch.randn(2, 8, device=device)
    task = Task(model, lambda: model(x).sum(), [])
    detach = torch.Tensor.detach
    hooks = functools.partial(torch.autograd.graph.saved_tensors_hooks, detach, detach)
    contexts: list[Any] = [contextlib.nullcontext, safe_ops.recompute, hooks]
    steps = {str(number): _step(task, context) for number, context in enumerate(contexts)}
    stock, ours, bare = race(steps, seconds, device).values()
    titles = "stock, µs", "recompute() (target)", "saved-tensor hooks that only detach"
    table_header("host time for each op, forward plus backward", *titles)
    label = "Linear, LayerNorm and GELU on 2x8"
    table_row(label, stock / len(layers) * 1e6, against(ours / stock, 1.4), bare / stock)


def run(device: str, seconds: float, only: str) -> dict[str, dict[str, tuple[float, float]]]:
    """Print the tables, and return each way's shares of stock's time and peak, by model."""
    _host_time(device, seconds)
    table_header(
        "model",
        "stock's peak, MB",
        "recompute(): peak (target)",
        "time (target)",
        "checkpointing: peak",
        "time",
        "with recompute(): peak",
        "convert(): peak",
        "with recompute(): peak",
    )
    points = {}
    for label, (make, peak_target, time_target) in TASKS.items():
        if only not in label:
            continue
        task = make(device)
        steps = {
            "stock": _step(task, contextlib.nullcontext),
            "recompute()": _step(task, safe_ops.recompute),
            "checkpointing": _step(task, functools.partial(_checkpointed, task)),
        }
        # After these steps the weights have gradients, which the peaks therefore leave out.
        times = race(steps, 3 * seconds, device)
        for name, context in (("convert()", contextlib.nullcontext), ("both", safe_ops.recompute)):
            steps[name] = _step(task, functools.partial(_converted, task, context))
        steps["checkpointed too"] = safe_ops.recompute(steps["checkpointing"])
        peaks = {name: live_and_peak(step, device)[1] for name, step in steps.items()}
        ours, theirs = (
            (times[n] / times["stock"], peaks[n] / peaks["stock"])
            for n in ("recompute()", "checkpointing")
        )
        table_row(
            label,
            f"{peaks['stock'] / 1e6:.0f}",
            against(ours[1], peak_target),
            against(ours[0], time_target),
            *theirs[::-1],
            *(peaks[name] / peaks["stock"] for name in ("checkpointed too", "convert()", "both")),
        )
        points[label] = {"recompute()": ours, "checkpointing": theirs}
    return points
