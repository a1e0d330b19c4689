"""The saved tensors of a node, still packed.

Unpacking one would run its hooks, and those of a checkpoint run a whole forward. Before torch 2.10
Python is not shown the hooks, so the extension is asked.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from .. import _torch as internals
from .._kernels import native
from .._torch.names import is_older_than

_HIDES_HOOKS = is_older_than("2.10")
HIDDEN = object()  # What a slot seems to hold where there is no extension to ask.


class _Slot(NamedTuple):
    register_hooks: Callable[..., None]
    unpack_hook: Any
    data: Any


def _shown(slot: Any, unpack: Callable[[], Any]) -> _Slot:
    try:
        hook, data = native.loaded().hooks_of_slot(slot)
    except (AttributeError, TypeError):  # There is no extension, or it cannot take torch's objects.
        return _Slot(slot.register_hooks, internals.active_unpack_hook(), HIDDEN)
    try:
        return _Slot(slot.register_hooks, hook, data if hook else unpack())
    except RuntimeError as error:  # It has been freed, or else is there and overwritten.
        is_there = "modified by an inplace" in str(error)
        return _Slot(slot.register_hooks, None, error.args if is_there else None)


def of(node: Any, name: str) -> list[Any]:
    """Those of that name, each with ``data`` and ``unpack_hook``. None remain after backward."""
    found = internals.raw_slots(node, name)
    if not _HIDES_HOOKS:
        return list(found) if isinstance(found, tuple) else [found]
    if not isinstance(found, tuple):
        return [_shown(found, lambda: internals.unpack_slots(node, name))]
    return [
        _shown(slot, lambda place=place: internals.unpack_slots(node, name)[place])  # type: ignore[misc]
        for place, slot in enumerate(found)
        if slot
    ]


def was_freed(node: Any) -> bool:
    """Whether a backward has let go of what this node saved."""
    for name in internals.slot_names(node.__class__):
        if all(slot.data is None or slot.data is HIDDEN for slot in of(node, name)):
            try:
                internals.unpack_slots(node, name)
            except RuntimeError as error:
                return "modified by an inplace" not in str(error)
    return False
