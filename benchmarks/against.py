"""This checkout beside another, in one run: ``python -m benchmarks.against FOLDER [TEXT]``.

Each checkout has a process of its own, in which it takes turns with stock.
TEXT chooses the rows that hold it.
"""

import contextlib
import copy
import functools
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch import nn

from .layouts import LAYOUTS

Work = Callable[[], object]
_SECONDS, _FEWEST_ROUNDS, _SECONDS_IN_A_TURN = 20, 17, 0.02


def _fused(name: str, layout: torch.memory_format, batch: int, size: int) -> tuple[Work, Work]:
    import torchvision

    import safe_ops

    from .steps import training_step

    model = torchvision.models.get_model(name).to(memory_format=layout)
    x = torch.randn(batch, 3, size, size).contiguous(memory_format=layout)
    return training_step(model, x), training_step(safe_ops.fuse(copy.deepcopy(model)), x)


def _relu(inplace: bool) -> tuple[Work, Work]:
    import safe_ops

    x, grad = torch.randn(1 << 10, requires_grad=True), torch.randn(1 << 10)

    def chain(relu: Callable[..., torch.Tensor]) -> object:
        out = x * 1
        for _ in range(8):
            out = relu(out + 1, inplace)
        return torch.autograd.grad(out, x, grad)

    return functools.partial(chain, nn.functional.relu), functools.partial(chain, safe_ops.relu)


def _protected() -> tuple[Work, Work]:
    import safe_ops

    from .steps import training_step

    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.ReLU())))
    x = torch.randn(32, 64)
    return training_step(model, x), training_step(model, x, safe_ops.protect)


# Each gives stock's work and ours.
_ROWS: dict[str, Callable[[], tuple[Work, Work]]] = {
    "relu, 2^10": functools.partial(_relu, False),
    "relu in place, 2^10": functools.partial(_relu, True),
    "protect(), small MLP": _protected,
    "fuse(), resnet18, 2x3x32x32": functools.partial(
        _fused, "resnet18", torch.contiguous_format, 2, 32
    ),
    **{
        f"fuse(), {name}, {label}": functools.partial(_fused, name, layout, 8, 224)
        for name in ("mobilenet_v2", "efficientnet_b0", "densenet121", "resnet50")
        for label, layout in LAYOUTS.items()
    },
}


def _serve(folder: str, pipe: Connection) -> None:
    """Given a row and whose work to run, it answers with the seconds of one call."""
    sys.path.insert(0, folder)
    from safe_ops._bench.timing import warm_the_heap

    warm_the_heap()
    works = functools.lru_cache(1)(lambda row: _ROWS[row]())
    with contextlib.suppress(EOFError):
        while True:
            row, is_ours = pipe.recv()
            work, calls, start = works(row)[is_ours], 0, time.perf_counter()
            while (seconds := time.perf_counter() - start) < _SECONDS_IN_A_TURN:
                work()
                calls += 1
            time.sleep(_SECONDS_IN_A_TURN)  # Its threads stop spinning.
            pipe.send(seconds / calls)


def main(other: str, only: str = "") -> None:
    context, pipes = multiprocessing.get_context("spawn"), []
    for folder in (Path(__file__).parent.parent, Path(other)):
        ours, theirs = context.Pipe()
        context.Process(target=_serve, args=(str(folder.resolve()), theirs), daemon=True).start()
        pipes.append(ours)

    def turn(pipe: Connection, row: str, is_ours: bool) -> float:
        pipe.send((row, is_ours))
        return pipe.recv()

    print("| work | stock, ms | stock's time over this one's | over the other's |")
    print("|---|---|---|---|")
    for row in (row for row in _ROWS if only in row):
        turns = [(pipe, row, is_ours) for pipe in pipes for is_ours in (False, True)]
        rounds, start = list[list[float]](), time.monotonic()
        while len(rounds) <= _FEWEST_ROUNDS or time.monotonic() - start < _SECONDS:
            rounds.append([turn(*each) for each in turns])
        del rounds[0]  # It has warmed up.
        this, that = (statistics.median(t[i] / t[i + 1] for t in rounds) for i in (0, 2))
        stock = statistics.median(times[0] for times in rounds) * 1e3
        print(f"| {row} | {stock:.4g} | {this:.2f} | {that:.2f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
