"""Times rivals against each other in one run.

``torch.utils.benchmark`` times one statement to its end before the next, so a machine's drift would
go into the ratios. It also has no CUDA events.
"""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

Work = Callable[[], object]
_TURN, _LONG = 0.02, 0.5  # Seconds. Work that takes longer than the second gets fewer turns.


class Seconds(NamedTuple):
    """For one call. On a GPU the host may be done long before the device is."""

    total: float
    host: float


def warm_the_heap() -> None:
    """Free one large tensor, as any real training run has done by its second step.

    Until then glibc hands a few megabytes back to the system after each call, and every rival
    would be timed on page faults.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def room_in_the_heap() -> object:
    """Leave a gap in the heap, which cannot go back to the system while the result is held.

    In a real step other tensors do that. An op alone would be timed on page faults, by chance.
    """
    warm_the_heap()
    return [torch.empty(30 << 20, dtype=torch.uint8, device="cpu") for _ in range(9)][-1]


def _time(work: Work, calls: int, device: torch.device) -> Seconds:
    events = []
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
        events = [torch.Event(device, enable_timing=True) for _ in range(2)]
        events[0].record(torch.accelerator.current_stream(device))
    start = time.perf_counter()
    for _ in range(calls):
        work()
    host = (time.perf_counter() - start) / calls
    if not events:
        return Seconds(host, host)
    events[1].record(torch.accelerator.current_stream(device))
    events[1].synchronize()
    return Seconds(events[0].elapsed_time(events[1]) / 1e3 / calls, host)


def race_in_full(
    rivals: Mapping[str, Work], seconds: float, device: torch.device | str
) -> dict[str, Seconds]:
    """Each rival's medians, after a warm-up.

    They take turns in shuffled order, so that the machine's drift falls on all alike. A
    turn starts with an untimed call, so that none pays for the memory that another freed.
    """
    device, calls, fewest = torch.device(device), {}, min(9, 1 + 3 * seconds)
    for name, work in rivals.items():
        work()
        if (once := _time(work, 1, device).total) > _LONG:
            fewest = min(fewest, 5)
        else:
            once = _time(work, 2, device).total
        calls[name] = max(1, min(1000, round(_TURN / once)))
    samples: dict[str, list[Seconds]] = {name: [] for name in rivals}
    names, shuffler, end = list(rivals), random.Random(0), time.perf_counter() + seconds
    while time.perf_counter() < end or len(samples[names[0]]) < fewest:
        shuffler.shuffle(names)
        for name in names:
            rivals[name]()
            samples[name].append(_time(rivals[name], calls[name], device))
    return {
        name: Seconds(*map(statistics.median, zip(*times, strict=True)))
        for name, times in samples.items()
    }
