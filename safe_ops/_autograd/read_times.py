"""Keeps the notes of who could read a storage, for as long as anything could ask.

A watch holds no memory, so it may ask about a tensor that has since been freed. The notes are
therefore held by the storage and by every watch on it, and go with the last of those. Until then
no other storage can take that identity.
"""

from typing import Any

import torch

from .._kernels import native
from .weak import SharedWeakValues


class ReadTimes(dict[Any, tuple[int, int]]):
    """For each engine, when the storage's earliest reader appeared, and when it was last read."""

    # The version at which a backward found an unchecked reader, and what kind that was.
    reader = -1, ""


_of_storages: SharedWeakValues[ReadTimes] = SharedWeakValues()


def of(storage: int) -> ReadTimes:
    """A watch in Python holds this result."""
    return _of_storages.setdefault(storage, ReadTimes())


def kept_for(storage: int, memory: torch.UntypedStorage) -> ReadTimes:
    """The same, to write to. The storage and the watches of C++ nodes now hold it."""
    times = vars(memory)["safe_ops_read_times"] = of(storage)
    if extension := native.loaded():
        extension.keep_while_watched(storage, times)
    return times
