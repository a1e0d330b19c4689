"""Refuses a backward in which a cure could hide a wrong recomputation.

A checkpointed function runs again in backward, and reads whatever it closes over as
that is then. Stock often stops such a backward by luck, at some other layer that saved
the same weights. Once protect() cures that layer, it must do the stopping itself.
"""

import copy
import threading
import weakref
from typing import NamedTuple

from .. import _torch_internals as internals


class Moment(NamedTuple):
    tick: float  # On the clock of records.now().
    next_node: int


class Cure(NamedTuple):
    """An overwritten tensor whose copy this backward used."""

    producer: int
    written: float
    storage: int
    is_parameter: bool
    error: Exception


class _Backward:
    def __init__(self) -> None:
        self.regions: set[Moment] = set()
        self.inputs: set[int] = set()
        self.cures: list[Cure] = []

    def check(self, cures: list[Cure], regions: set[Moment]) -> None:
        for cure in cures:
            # A region gets a copy of its inputs, and cannot read what was made after it.
            if cure.storage not in self.inputs and any(
                cure.producer < region.next_node and region.tick < cure.written
                for region in regions
            ):
                raise copy.copy(cure.error)  # Its traceback must not lead back to this.

    def finish(self) -> None:
        self.check(self.cures, self.regions)


_running: weakref.WeakValueDictionary[int, _Backward] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def _current() -> _Backward:
    number = internals.running_backward()
    with _lock:
        backward = _running.get(number)
        if backward is None:
            backward = _Backward()
            if number >= 0:  # The engine holds the callback, and so this, until it ends.
                _running[number] = backward
                internals.after_backward(backward.finish)
    return backward


# Parameters are judged at once, before a wrong gradient reaches them. The rest wait for
# the end, by when every region has shown its inputs.


def note_region(moment: Moment, input_storage: int | None = None) -> None:
    backward = _current()
    if input_storage is not None:
        backward.inputs.add(input_storage)
    if moment not in backward.regions:
        backward.regions.add(moment)
        backward.check([cure for cure in backward.cures if cure.is_parameter], {moment})


def note_cure(cure: Cure) -> None:
    backward = _current()
    backward.cures.append(cure)
    if cure.is_parameter:
        backward.check([cure], backward.regions)
