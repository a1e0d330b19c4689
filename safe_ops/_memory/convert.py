"""``convert()`` and ``revert()``. Each changes a layer's class and nothing else of it."""

from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from .. import modules
from .layers import LEAN

Model = TypeVar("Model", bound=nn.Module)
Exclusion = str | type[nn.Module]

_MODULES = [getattr(modules, name) for name in modules.__all__]
_SAFE = {safe.__base__: safe for safe in _MODULES if safe.__base__ is not nn.Module} | LEAN
_STOCK = {safe: stock for stock, safe in _SAFE.items()}
# Tells a converted layer from a Safe layer that the user chose. Pickles hold this name.
_MARK = "_safe_ops_converted"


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


def convert_layer(layer: nn.Module) -> bool:
    """Convert one layer if it is exactly a stock class that we cover, and say so."""
    if type(layer) not in _SAFE or "forward" in vars(layer):
        return False
    layer.__class__ = _SAFE[type(layer)]
    vars(layer)[_MARK] = True
    return True


def revert_layer(layer: nn.Module) -> bool:
    if type(layer) not in _STOCK or not vars(layer).pop(_MARK, False):
        return False
    layer.__class__ = _STOCK[type(layer)]
    return True


def convert(model: Model, *, exclude: Exclusion | Iterable[Exclusion] = ()) -> Model:
    """Swap layers for ones that keep less for backward, in place, and return the model.

    Args:
        model: any module. Its parameters, hooks, mode and ``state_dict`` stay as they are.
        exclude: names from ``named_modules()``, or classes, to leave with all inside them.

    >>> convert(nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)), exclude=[nn.MaxPool2d])[0]
    SafeReLU()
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
