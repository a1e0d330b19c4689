"""The names that stored pickles look up here."""

from typing import Any

from ._memory.convert import mark_of
from ._memory.layers import SAFE


def __getattr__(name: str) -> Any:
    for stock, safe in SAFE.items():
        if name == safe.__name__:  # Format 1: the class of a converted layer.
            return safe
        if name == stock.__name__:  # Format 2: the mark of one.
            return mark_of(stock)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
