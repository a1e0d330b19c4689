"""Counts what PyTorch's allocators hand out, through the profiler."""

import itertools
import os
from collections.abc import Callable

from torch.autograd.profiler import profile


def live_and_peak(work: Callable[[], object], device: str = "cpu") -> tuple[int, int]:
    """The bytes that work's result keeps alive on a kind of device, and the most meanwhile."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would log each start and stop.
    with profile(profile_memory=True, use_kineto=True) as profiler:
        result = work()
    changes = sorted(
        (event.start_ns(), event.nbytes())
        for event in profiler.kineto_results.events()  # type: ignore[union-attr]
        if event.name() == "[memory]" and event.device_type().name.lower() == device
    )
    levels = list(itertools.accumulate((change for _, change in changes), initial=0))
    del result
    return levels[-1], max(levels)
