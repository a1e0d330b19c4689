"""What the guards remember of their cures, and of who could have read the overwritten tensors.

Stock stops a program at the first backward that needs an overwritten tensor. A cure lets the
program go on, so it must be judged against every backward of the program, and not only its own.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .._autograd.weak import SharedWeakSet
from .._saved.engine import Engine
from .errors import InplaceError


class Cure(NamedTuple):
    """An overwritten tensor that a backward has gone on without. Times are the engine's ticks."""

    storage: int
    producer: int  # The sequence number of the node that made it, or -1.
    saver: float  # That of the node that needs it. Either may be another thread's than a reader's.
    saved_at: int  # Or 0, if that is not known.
    written_from: int  # The first write was no earlier,
    written_until: int  # and the last no later.
    is_declared: bool  # Whether an op's schema declared the write.
    is_parameter: bool
    make_error: Callable[[str], InplaceError]  # Given the problem.


class LiveCures:
    """The latest cure of each storage, until that storage is freed.

    Iterating over a ``WeakKeyDictionary`` would raise if another thread's backward added a cure.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Cure, object]] = {}

    def get(self, storage: int) -> Cure | None:
        entry = self._entries.get(storage)
        return entry[0] if entry else None

    def add(self, cure: Cure, memory: torch.UntypedStorage) -> None:
        # The callback is given the reference, which pop() takes as its default.
        forget = functools.partial(self._entries.pop, cure.storage)
        self._entries[cure.storage] = cure, weakref.ref(memory, forget)

    def __iter__(self) -> Iterator[Cure]:
        return (cure for cure, _ in self._entries.copy().values())


class History:
    def __init__(self) -> None:
        self.cures = LiveCures()  # Those without which stock would have stopped.
        # For observation.py.
        self.observed: SharedWeakSet[Any] = SharedWeakSet()
        self.holding_arrays: SharedWeakSet[Any] = SharedWeakSet()
        self.unobserved: collections.deque[tuple[int, int]] = collections.deque(maxlen=1 << 14)
        # For recomputation.py: the finished backwards that recomputed, oldest first.
        self.backwards: list[Any] = []


@functools.cache
def history_of(engine: Engine) -> History:
    """Each engine has a clock of its own."""
    return History()
