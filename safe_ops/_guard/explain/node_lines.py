"""Which line made which autograd nodes, and when."""

import collections
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ... import _torch as internals
from ..._saved import sites


class Entry(NamedTuple):
    """The nodes with the sequence numbers from first to before end."""

    first: int
    end: int
    tick: int
    site: int


_entries: collections.deque[Entry] = collections.deque(maxlen=1 << 17)
_thread = threading.local()


def skip() -> None:
    """The nodes that have been made so far are of unknown lines."""
    _thread.noted = internals.next_sequence_number()


def note(now: Callable[[], int], site: int | None = None) -> None:
    """Put the nodes that have been made since the last note down to the running line."""
    first, end = getattr(_thread, "noted", 0), internals.next_sequence_number()
    if first != end:
        _thread.noted = end
        if internals.running_backward() < 0:
            site = sites.here() if site is None else site
            _entries.append(Entry(first, end, now(), site))


def entries() -> Sequence[Entry]:
    return list(_entries)


def entry_of(entries: Sequence[Entry], node: int) -> Entry | None:
    return next((entry for entry in reversed(entries) if entry.first <= node < entry.end), None)


def site_of(entries: Sequence[Entry], node: int) -> int:
    entry = entry_of(entries, node)
    return -1 if entry is None else entry.site


def start_of_line(entries: Sequence[Entry], node: int, earliest: int) -> int:
    """The first node of the run of the user's line that made this one."""
    start, line = node, None
    for entry in itertools.dropwhile(lambda e: not e.first <= node < e.end, reversed(entries)):
        frame = sites.site(entry.site).frame
        if entry.end <= earliest or (line and frame != line):
            break
        start, line = entry.first, frame
    return max(start, earliest)


def first_node_after(entries: Sequence[Entry], tick: int) -> int | None:
    later = None
    for entry in reversed(entries):
        if entry.tick <= tick:
            break
        later = entry.first
    return later


def first_repeat(entries: Sequence[Entry], oldest: int, boundary: int) -> int | None:
    """The first node from the boundary on whose line had also run before: a loop has come round."""
    before = {entry.site for entry in entries if oldest < entry.end <= boundary}
    return next((e.first for e in entries if e.first >= boundary and e.site in before), None)
