"""``convert()`` and ``revert()``. Each sets or clears a layer's mark, and nothing else of it."""

import importlib.util
import weakref
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from .._ops.forwards import set_wrapped
from .._ops.marks import MARK
from .layers import SAFE, when_marked

Model = TypeVar("Model", bound=nn.Module)
Exclusion = str | type[nn.Module]

_STOCK = {safe: stock for stock, safe in SAFE.items()}


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class Mark:
    """Shared by the converted layers of one class. While it lives, the class heeds it."""

    def __init__(self, stock: type[nn.Module]) -> None:
        self.stock, self.safe = stock, SAFE[stock]
        setattr(stock, MARK, None)  # Or each unmarked layer would pay for a failed look-up.
        set_wrapped(stock, when_marked, True)
        weakref.finalize(self, _unwrap, stock).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        # safe_ops._neighbours.ReLU, say, or None where this package is absent. The layer then
        # loads as stock's, which keeps a graph that torch.fx has traced free of us.
        name = _Call(getattr, _Call(importlib.util.find_spec, "safe_ops"), "name", "builtins")
        names = _Call(getattr, _Call(importlib.import_module, name), "_neighbours", None)
        return getattr, (names, self.stock.__name__, None)

    def __deepcopy__(self, memo: Any) -> "Mark":
        return self


_marks: weakref.WeakValueDictionary[type[nn.Module], Mark] = weakref.WeakValueDictionary()


def _unwrap(stock: type[nn.Module]) -> None:
    if stock not in _marks:
        set_wrapped(stock, when_marked, False)
        if MARK in vars(stock):
            delattr(stock, MARK)


def mark_of(stock: type[nn.Module]) -> Mark:
    return _marks.get(stock) or _marks.setdefault(stock, Mark(stock))


def check_model(op: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{op}: model must be an nn.Module, not {type(model).__name__}")


def _excluded(model: nn.Module, exclude: Exclusion | Iterable[Exclusion]) -> set[int]:
    named = dict(model.named_modules(remove_duplicate=False))
    roots: list[nn.Module] = []
    for entry in [exclude] if isinstance(exclude, str | type) else exclude:
        if isinstance(entry, type) and issubclass(entry, nn.Module):
            roots += [module for module in named.values() if isinstance(module, entry)]
        elif not isinstance(entry, str):
            raise TypeError(f"convert: exclude takes names and module classes, not {entry!r}")
        elif entry in named:
            roots.append(named[entry])
        else:
            raise ValueError(
                f"convert: exclude names {entry!r}, which is not in model.named_modules()"
            )
    return {id(module) for root in roots for module in root.modules()}


def convert_layer(layer: nn.Module) -> None:
    """Convert one layer if it is exactly a stock class that we cover."""
    if type(layer) in _STOCK:  # One that was stored in format 1 gets its type back.
        revert_layer(layer)
    if type(layer) in SAFE and "forward" not in vars(layer):
        vars(layer)[MARK] = mark_of(type(layer))


def revert_layer(layer: nn.Module) -> None:
    # With no mark, a Safe class is the user's own choice.
    if vars(layer).pop(MARK, None) is True and type(layer) in _STOCK:
        layer.__class__ = _STOCK[type(layer)]


def convert(model: Model, *, exclude: Exclusion | Iterable[Exclusion] = ()) -> Model:
    """Make layers keep less for backward, in place, and return the model.

    Args:
        model: any module. Its types, parameters, hooks, mode and ``state_dict`` stay as they are.
        exclude: names from ``named_modules()``, or classes, to leave with all inside them.

    >>> import torch
    >>> model = convert(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))
    >>> model(torch.ones(2)).add_(1).sum().backward()
    """
    check_model("convert", model)
    excluded = _excluded(model, exclude)
    for layer in model.modules():
        if id(layer) not in excluded:
            convert_layer(layer)
    return model


def revert(model: Model) -> Model:
    """Undo :func:`convert`, in place, and return the model.

    >>> revert(convert(nn.ReLU()))
    ReLU()
    """
    check_model("revert", model)
    for layer in model.modules():
        revert_layer(layer)
    return model
