"""A weak set for objects that several threads share."""

import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

_T = TypeVar("_T")


class SharedWeakSet(Generic[_T]):
    """Before Python 3.14, a loop over a ``WeakSet`` raises if another thread adds to it."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[_T]] = set()

    def add(self, item: _T) -> None:
        self._references.add(weakref.ref(item, self._references.discard))

    def __iter__(self) -> Iterator[_T]:
        return (item for alive in self._references.copy() if (item := alive()) is not None)
