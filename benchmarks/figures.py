"""Times, and a figure beside its target."""

from collections.abc import Mapping

import torch

from safe_ops._bench.timing import Work, race_in_full


def race(
    rivals: Mapping[str, Work], seconds: float, device: torch.device | str
) -> dict[str, float]:
    return {name: times.total for name, times in race_in_full(rivals, seconds, device).items()}


def against(figure: float, target: float | None, *, at_least: bool = False) -> str:
    """A figure beside its target, which is an upper bound unless it is said to be a lower one."""
    if target is None:
        return f"{figure:.2f}"
    is_missed = figure < target if at_least else figure > target
    return f"{figure:.2f} ({target}{' MISSED' * is_missed})"
