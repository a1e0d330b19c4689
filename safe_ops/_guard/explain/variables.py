"""Finds what the user's code calls an object."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from ... import _torch as internals
from ..._autograd.graph import frames
from ..._saved import sites

_MOST_ITEMS = 64


class Variable(NamedTuple):
    name: str
    sequence: type | None = None  # The variable's type, if the object is one of its items.
    place: int = 0

    def __str__(self) -> str:
        return f"{self.name}[{self.place}]" if self.sequence else self.name

    def detaching(self) -> str:
        """A statement that detaches it. The items beside it are most likely state as well."""
        items = f"t.detach() for t in {self.name}"
        if self.sequence in (list, tuple):
            return f"{self.name} = " + (
                f"[{items}]" if self.sequence is list else f"tuple({items})"
            )
        return f"{self} = {self}.detach()"


def _within(name: str, value: Any) -> Iterator[tuple[Variable, Any]]:
    """The value and its parts. This runs none of the user's code."""
    kind = type(value)
    if name != "self":
        yield Variable(name), value
    if kind in (list, tuple, collections.deque) and len(value) <= _MOST_ITEMS:
        yield from ((Variable(name, kind, place), item) for place, item in enumerate(value))
    elif kind is dict and len(value) <= _MOST_ITEMS:
        keys = (key for key in value if type(key) in (str, int))
        yield from ((Variable(f"{name}[{key!r}]"), value[key]) for key in keys)
    elif name == "self" and kind.__dictoffset__:
        attributes = {key: item for key, item in vars(value).items() if not key.startswith("_")}
        if issubclass(kind, nn.Module) and "training" in attributes:
            attributes |= internals.state_tables(value)[1]
        for key, item in attributes.items():
            yield from _within(f"self.{key}", item)


def variable_of(wanted: object) -> Variable | None:
    """An attribute lives longest, so that comes first, and then the user's outermost variable."""
    found: dict[tuple[bool, bool, bool], Variable] = {}
    for frame in filter(sites.is_outside_torch, frames()):
        is_users = sites.is_users(frame)
        for name, value in {**(frame.f_globals if is_users else {}), **frame.f_locals}.items():
            for variable, item in _within(name, value) if name[:1].isalpha() else ():
                if item is wanted:
                    found[name == "self", is_users, "[" not in str(variable)] = variable
    return found[max(found)] if found else None
