"""Counts what PyTorch's allocators hand out, through the profiler."""

import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

from torch.autograd.profiler import profile


def _changes(events: list[Any], device: str) -> Iterator[tuple[int, int]]:
    """The time and the size of each. The size is negative where memory is freed."""
    for event in events:
        if event.name == "[memory]" and event.extra_fields.device.type == device:
            yield event.start_time_ns, event.extra_fields.alloc_size
        yield from _changes(event.children, device)


def live_and_peak(work: Callable[[], object], device: str = "cpu") -> tuple[int, int]:
    """The bytes that work's result keeps alive on a kind of device, and the most meanwhile."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would log each start and stop.
    with profile(profile_memory=True, use_kineto=True) as profiler:
        result = work()
    del result
    results: Any = profiler.kineto_results
    changes = sorted(_changes(results.experimental_event_tree(), device), key=lambda c: c[0])
    levels = list(itertools.accumulate((size for _, size in changes), initial=0))
    return levels[-1], max(levels)
