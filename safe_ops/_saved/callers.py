"""Finds out who has asked for a saved tensor: a custom Function, or somebody else's unpack hook."""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import _torch as internals
from . import sites


class _Thread(threading.local):
    foreign_hooks = 0  # How many of their unpack hooks are running.


_thread = _Thread()


def call_foreign_unpack(unpack: Callable[[Any], Tensor], packed: Any) -> Tensor:
    depth = _thread.foreign_hooks
    try:
        _thread.foreign_hooks = depth + 1
        return unpack(packed)
    finally:
        _thread.foreign_hooks = depth


def is_in_foreign_unpack() -> bool:
    """Whether foreign hooks are the ones asking, as a checkpoint does for its inputs."""
    return _thread.foreign_hooks > 0


def running_function() -> Any:
    """The node of the custom Function whose backward has caused this hook, if any."""
    # Showing a built-in node to Python is not free of harm, so the calling code is tested first.
    caller = sites.hook_caller()
    if caller is None or caller is internals.engine_call_code() or is_in_foreign_unpack():
        return None
    node = internals.running_node()
    return node if internals.is_function_node(node) else None
