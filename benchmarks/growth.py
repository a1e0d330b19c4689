"""How the guards' time grows with the length of a loop. Linear is 10."""

import contextlib
import timeit
from collections.abc import Callable

import numpy
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import safe_ops
from safe_ops._bench.tables import table_header, table_row

from .steps import Context


def _rows_through_data(steps: int, weight: Tensor) -> Tensor:
    rows, loss = torch.zeros(steps, 16), torch.zeros(())
    for t in range(steps):
        rows.data[t] = t
        loss = loss + (rows[t] * weight).sum()
    return loss


def _columns(steps: int, weight: Tensor) -> Tensor:
    columns, loss = torch.zeros(16, steps), torch.zeros(())
    for t in range(steps):
        columns[:, t] = t
        loss = loss + (columns[:, t] * weight).sum()
    return loss


def _numpy_and_checkpoints(steps: int, weight: Tensor) -> Tensor:
    state = weight * 1
    for row in numpy.ones((steps, 16), dtype=numpy.float32):
        state = checkpoint(torch.tanh, state + torch.from_numpy(row) * weight, use_reentrant=False)
    return state.sum()


def _overwritten_state(steps: int, weight: Tensor) -> Tensor:
    state = weight * 1
    for _ in range(steps):
        state = state.tanh().add_(0.1)
    return state.sum()


_LOOPS: list[tuple[str, Context, Callable[[int, Tensor], Tensor]]] = [
    ("diagnose(), rows written through .data", safe_ops.diagnose, _rows_through_data),
    ("protect(), rows written through .data", safe_ops.protect, _rows_through_data),
    ("protect(), columns written in place", safe_ops.protect, _columns),
    ("protect(), NumPy inputs and checkpoints", safe_ops.protect, _numpy_and_checkpoints),
    ("protect(), a state overwritten at each step", safe_ops.protect, _overwritten_state),
    ("stock, rows written through .data", contextlib.nullcontext, _rows_through_data),
]


def _seconds(context: Context, loop: Callable[[int, Tensor], Tensor], steps: int) -> float:
    def work() -> None:
        with context():
            loop(steps, torch.ones(16, requires_grad=True)).backward()

    return min(timeit.repeat(work, number=1, repeat=2))


def run(only: str) -> None:
    table_header("loop, forward plus backward", "1,000 steps, s", "10,000 steps over that")
    for label, context, loop in _LOOPS:
        if only in label:
            short, long = (_seconds(context, loop, steps) for steps in (1000, 10_000))
            table_row(label, short, f"{long / short:.1f}")
