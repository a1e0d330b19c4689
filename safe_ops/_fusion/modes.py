"""Whether a function mode or a dispatch mode would miss a call that ``fuse()`` replaces.

Such a mode gets stock's call. But a checkpoint must save the same tensors in both of its runs, and
the modes around the first are not those around the second. So the second run counts the modes
that were around the first, and those that the checkpointed function enters itself.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import _torch as internals


class _Thread(threading.local):
    added = 0, 0  # To the numbers of function modes and of dispatch modes.


_thread = _Thread()


def count() -> tuple[int, int]:
    """The function modes and the dispatch modes that could change a call."""
    (functions, dispatches), added = internals.count_modes(), _thread.added
    return functions + added[0], dispatches + added[1]


def as_counted_now(unpack: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    """Wrap the unpack hook of a block that is being entered, which may run its forward again."""
    first = count()

    @functools.wraps(unpack)
    def unpack_as_counted(packed: Any) -> Tensor:
        outer, present = _thread.added, internals.count_modes()
        try:
            _thread.added = first[0] - present[0], first[1] - present[1]
            return unpack(packed)
        finally:
            _thread.added = outer

    return unpack_as_counted
