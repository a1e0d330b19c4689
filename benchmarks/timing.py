"""Times rivals against each other in one run, and prints tables."""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

Work = Callable[[], object]


def warm_the_heap() -> None:
    """Free one large tensor, as any real training run has done by its second step.

    Until then glibc hands a few megabytes back to the system after each call, and every rival
    would be timed on page faults.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _time(work: Work, calls: int) -> float:
    start = _clock()
    for _ in range(calls):
        work()
    return (_clock() - start) / calls


def race(rivals: Mapping[str, Work], seconds: float) -> dict[str, float]:
    """Each rival's median seconds per call.

    They take turns in shuffled order, so that the machine's drift falls on all alike. A
    turn starts with an untimed call, so that none pays for the memory that another freed.
    """
    calls = {}
    for name, work in rivals.items():
        _time(work, 2)
        calls[name] = max(1, min(1000, round(0.02 / _time(work, 2))))
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    names, shuffler, end = list(rivals), random.Random(0), _clock() + seconds
    while _clock() < end or len(samples[names[0]]) < min(9, 1 + 3 * seconds):
        shuffler.shuffle(names)
        for name in names:
            rivals[name]()
            samples[name].append(_time(rivals[name], calls[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def table_header(*titles: str) -> None:
    print()
    table_row(*titles)
    print("|" + "---|" * len(titles))


def table_row(*cells: str | float | None) -> None:
    texts: Sequence[str] = [
        "" if cell is None else cell if isinstance(cell, str) else f"{cell:.{2 + (cell < 0.1)}f}"
        for cell in cells
    ]
    print("| " + " | ".join(texts) + " |", flush=True)


def against(figure: float, target: float | None, *, at_least: bool = False) -> str:
    """A figure beside its target, which is an upper bound unless it is said to be a lower one."""
    if target is None:
        return f"{figure:.2f}"
    is_missed = figure < target if at_least else figure > target
    return f"{figure:.2f} ({target}{' MISSED' * is_missed})"
