"""Weak containers for objects that several threads share."""

import weakref
from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

_T = TypeVar("_T")


class SharedWeakSet(Generic[_T]):
    """Before Python 3.14, a loop over a ``WeakSet`` raises if another thread adds to it."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[_T]] = set()

    def add(self, item: _T) -> None:
        self._references.add(weakref.ref(item, self._references.discard))

    def discard(self, item: _T) -> None:
        self._references.discard(weakref.ref(item))

    def __iter__(self) -> Iterator[_T]:
        return (item for alive in self._references.copy() if (item := alive()) is not None)


class SharedWeakValues(Generic[_T]):
    """``WeakValueDictionary.setdefault`` can give two threads a value each, and keep only one.

    This takes no lock, which a fork or a finalizer could leave waiting for ever.
    """

    def __init__(self) -> None:
        self._references: dict[Hashable, weakref.ref[_T]] = {}

    def get(self, key: Hashable) -> _T | None:
        reference = self._references.get(key)
        return reference() if reference else None

    def setdefault(self, key: Hashable, value: _T) -> _T:
        references, remove_if_dead = self._references, _remove_dead_weakref  # That is atomic.
        ours = weakref.ref(value, lambda _: remove_if_dead(references, key))
        while (kept := references.setdefault(key, ours)()) is None:
            remove_if_dead(references, key)
        return kept
