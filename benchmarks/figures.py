"""Times, peaks, and a figure beside its target."""

from collections.abc import Callable, Mapping

import torch

from safe_ops._bench.timing import Work, race_in_full
from safe_ops._memory.allocations import changes_in


def race(
    rivals: Mapping[str, Work], seconds: float, device: torch.device | str
) -> dict[str, float]:
    return {name: times.total for name, times in race_in_full(rivals, seconds, device).items()}


def live_and_peak(work: Callable[[], object], device: str = "cpu") -> tuple[int, int]:
    """The bytes that work's result keeps alive on a kind of device, and the most meanwhile."""
    levels = changes_in(work, device)[1]
    return levels[-1], max(levels)


def against(figure: float, target: float | None, *, at_least: bool = False) -> str:
    """A figure beside its target, which is an upper bound unless it is said to be a lower one."""
    if target is None:
        return f"{figure:.2f}"
    is_missed = figure < target if at_least else figure > target
    return f"{figure:.2f} ({target}{' MISSED' * is_missed})"
