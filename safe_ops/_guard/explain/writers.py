"""Which op and which layer made each recent write, where one line calls a whole model."""

import collections
import threading
from typing import NamedTuple

from ..._saved.records import Culprit
from .names import Callers


class _Write(NamedTuple):
    tick: int
    site: int
    op: str
    callers: Callers


_writes: collections.deque[_Write] = collections.deque(maxlen=4096)
running = threading.local()  # Its func is the function of torch's that is being called.


def running_name() -> str:
    return getattr(getattr(running, "func", None), "__name__", "")


def note(tick: int, site: int) -> None:
    _writes.append(_Write(tick, site, running_name() or "an in-place op", Callers()))


def of(culprit: Culprit) -> str:
    """Empty if the write was made outside any layer."""
    last = next((write for write in reversed(_writes.copy()) if write.tick <= culprit.tick), None)
    layer = last.callers.names(None).layer if last and last.site == culprit.site else ""
    return f"{last.op} in {layer}" if last and layer else ""
