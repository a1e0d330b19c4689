"""Counts what PyTorch's CPU allocator hands out, through the profiler."""

import itertools
import os
from collections.abc import Callable

from torch.profiler import ProfilerActivity, profile

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would log each start and stop.


def live_and_peak(work: Callable[[], object]) -> tuple[int, int]:
    """The bytes that work's result keeps alive, and the most that were alive meanwhile."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = work()
    events = profiler.profiler.kineto_results.events()  # type: ignore[union-attr]
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    levels = list(itertools.accumulate((change for _, change in changes), initial=0))
    del result
    return levels[-1], max(levels)
