"""Which op and which layer made each recent write, where one line calls a whole model."""

import collections
import threading
from typing import Any, NamedTuple

from ..._saved.records import Culprit
from .names import Callers


class _Write(NamedTuple):
    tick: int
    site: int
    op: str
    callers: Callers


_writes: collections.deque[_Write] = collections.deque(maxlen=4096)
running = threading.local()  # Its func is the function of torch's that is being called.


def note(tick: int, site: int) -> None:
    """Call this just before a write."""
    func: Any = getattr(running, "func", None)
    op = getattr(func, "__name__", "an in-place op")
    _writes.append(_Write(tick, site, op, Callers()))


def of(culprit: Culprit) -> str:
    """Empty if the write was made outside any layer."""
    last = next((write for write in reversed(_writes.copy()) if write.tick <= culprit.tick), None)
    layer = last.callers.names(None).layer if last and last.site == culprit.site else ""
    return f"{last.op} in {layer}" if last and layer else ""
