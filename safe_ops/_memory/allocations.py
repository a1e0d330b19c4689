"""Counts what PyTorch's allocators hand out, through the profiler."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.autograd.profiler import profile

LAYER = "safe_ops.layer:"  # What a range of the profiler begins with if it is a layer's forward.
LOSS, BACKWARD = "the loss", "backward's own tensors"
LOG_PROBABILITIES = "log_softmax and logsumexp"


def _profiled(work: Callable[[], object]) -> Any:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would log each start and stop.
    with profile(profile_memory=True, use_kineto=True) as profiler:
        result = work()
    del result
    return profiler.kineto_results


class _Change(NamedTuple):
    time: int
    address: int
    size: int  # Negative where memory is freed.
    owner: str


def _changes(
    events: list[Any], device: str, owner: str, of_loss: dict[int, str]
) -> Iterator[_Change]:
    """Names only label the figures. of_loss gathers the owners of the loss's nodes, by number."""
    for event in sorted(events, key=lambda event: event.start_time_ns):
        name, fields, inner = event.name, event.extra_fields, owner
        if name == "[memory]":
            if fields.device.type == device:
                yield _Change(event.start_time_ns, fields.ptr, fields.alloc_size, owner)
            continue
        number = getattr(fields, "sequence_number", -1)
        if name.startswith("autograd::engine::evaluate_function"):
            inner = of_loss.get(number, BACKWARD)
        elif name.startswith(LAYER):
            inner = name.removeprefix(LAYER)
        elif name.startswith("aten::") and ("_loss" in name or "cross_entropy" in name):
            inner = LOSS
        elif name in ("aten::log_softmax", "aten::logsumexp") and owner != LOSS:
            inner = LOG_PROBABILITIES
        if inner in (LOSS, LOG_PROBABILITIES) and number >= 0:
            of_loss[number] = inner
        yield from _changes(event.children, device, inner, of_loss)


def changes_in(work: Callable[[], object], device: str) -> tuple[list[_Change], list[int]]:
    tree = _profiled(work).experimental_event_tree()
    changes = sorted(_changes(tree, device, "", {}), key=lambda change: change.time)
    return changes, list(itertools.accumulate((change.size for change in changes), initial=0))


def peak_by_owner(work: Callable[[], object], device: str) -> tuple[int, Counter[str]]:
    """The peak, and the bytes that are then alive by the layer that allocated them."""
    changes, levels = changes_in(work, device)
    alive = {change.address: change for change in changes[: levels.index(max(levels))]}
    owners: Counter[str] = Counter()
    for change in alive.values():
        owners[change.owner] += max(change.size, 0)
    return max(levels), +owners
