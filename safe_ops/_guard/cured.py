"""What the guards remember of their cures, and of who could have read the overwritten tensors.

Stock stops a program at the first backward that needs an overwritten tensor. A cure lets the
program go on, so it must be judged against every backward of the program, and not only its own.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from .. import _torch as internals
from .._saved.engine import Engine
from .errors import InplaceError

Value = TypeVar("Value")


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


class ByStorage(Generic[Value]):
    """A value for each storage, until it has been freed and the backward that saw it has ended."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Callable[[], Any], int, Value]] = {}
        self._sweep_at = 4

    def get(self, storage: int) -> Value | None:
        entry = self._entries.get(storage)
        return entry[2] if entry and self._holds(entry) else None

    def set(self, storage: int, memory: torch.UntypedStorage, value: Value) -> None:
        if len(self._entries) >= self._sweep_at:
            self._entries = {key: e for key, e in list(self._entries.items()) if self._holds(e)}
            self._sweep_at = 2 * len(self._entries) + 4
        self._entries[storage] = weakref.ref(memory), internals.running_backward(), value

    def of_live_storage(self, storage: int) -> Value | None:
        """For a storage that may have taken the identity of one that has just been freed."""
        entry = self._entries.get(storage)
        return entry[2] if entry and entry[0]() is not None else None

    def __iter__(self) -> Iterator[Value]:
        return (value for memory, _, value in list(self._entries.values()) if memory() is not None)

    @staticmethod
    def _holds(entry: tuple[Callable[[], Any], int, Any]) -> bool:
        return entry[0]() is not None or entry[1] == internals.running_backward()


class History:
    def __init__(self) -> None:
        self.cures = ByStorage[Cure]()  # Those without which stock would have stopped.
        # For observation.py. A read is when its earliest reader appeared, and when it last read.
        self.reads = ByStorage[tuple[int, int]]()
        self.observed: weakref.WeakSet[Any] = weakref.WeakSet()
        self.holding_arrays: weakref.WeakSet[Any] = weakref.WeakSet()
        self.unobserved: collections.deque[tuple[int, int]] = collections.deque(maxlen=1 << 14)
        # For recomputation.py: the finished backwards that recomputed, oldest first.
        self.backwards: list[Any] = []


@functools.cache
def history_of(engine: Engine) -> History:
    """Each engine has a clock of its own."""
    return History()
