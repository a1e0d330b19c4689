"""Finds what the user's code calls an object."""

import collections
from collections.abc import Iterator
from typing import Any

from torch import nn

from ... import _torch as internals
from ..._autograd.graph import frames
from ..._saved import sites

_MOST_ITEMS = 64


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """It runs none of the user's code."""
    kind = type(value)
    if kind in (list, tuple, collections.deque) and len(value) <= _MOST_ITEMS:
        yield from ((f"{name}[{place}]", item) for place, item in enumerate(value))
    elif kind is dict and len(value) <= _MOST_ITEMS:
        yield from ((f"{name}[{key!r}]", v) for key, v in value.items() if type(key) in (str, int))
    elif name == "self" and hasattr(kind, "__weakref__"):
        attributes = dict(vars(value))
        if issubclass(kind, nn.Module) and "training" in attributes:
            attributes |= internals.state_tables(value)[1]
        yield from ((f"self.{key}", item) for key, item in attributes.items())


def name_of(wanted: object) -> str | None:
    """An attribute lives longest, so that comes first, and then the outermost variable."""
    found = []
    for frame in filter(sites.is_outside_torch, frames()):
        scopes = frame.f_locals, frame.f_globals if sites.is_users(frame) else {}
        for name, value in (item for scope in scopes for item in list(scope.items())):
            if name.startswith(("_", "@", ".")):
                continue
            for label, part in ((name, value), *_parts(name, value)):
                held = [(label, part), *(_parts(label, part) if label.startswith("self.") else ())]
                found += [
                    (
                        each.startswith("self."),
                        sites.is_users(frame),
                        "[" not in each,
                        len(found),
                        each,
                    )
                    for each, item in held
                    if item is wanted and each != "self"
                ]
    return max(found)[-1] if found else None
