"""The names that stored pickles look up here."""

from typing import Any

from ._fusion.norms import stored_mark
from ._memory import layers  # noqa: F401  It defines the lean classes.
from ._ops.marks import SAFE, mark_of


def __getattr__(name: str) -> Any:
    for stock, safe in SAFE.items():
        if name == safe.__name__:  # Format 1: the class of a converted layer.
            return safe
        if name == stock.__name__:  # Later formats: the mark of one.
            return mark_of(stock)
    if mark := stored_mark(name):  # From format 4: the mark of a fused norm.
        return mark
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
