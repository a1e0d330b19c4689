"""``convert()``, ``fuse()`` and ``revert()``. Each sets or clears marks on layers, and no more."""

import warnings
from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from .. import _torch as internals
from .._fusion.kinds import KINDS
from .._fusion.norms import FUSED, fuse_layer
from .._ops.marks import CHOSEN, MARK, mark
from ..norm_modules import BatchNormAct
from .layers import CONVERTIBLE

Model = TypeVar("Model", bound=nn.Module)
Exclusion = str | type[nn.Module]


def check_model(op: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{op}: model must be an nn.Module, not {type(model).__name__}")


def _layers(op: str, model: nn.Module, exclude: Exclusion | Iterable[Exclusion]) -> list[nn.Module]:
    check_model(op, model)
    internals.require(op)
    named = dict(model.named_modules(remove_duplicate=False))
    roots: list[nn.Module] = []
    for entry in [exclude] if isinstance(exclude, str | type) else exclude:
        if isinstance(entry, type) and issubclass(entry, nn.Module):
            roots += [module for module in named.values() if isinstance(module, entry)]
        elif not isinstance(entry, str):
            raise TypeError(f"{op}: exclude takes names and module classes, not {entry!r}")
        elif entry in named:
            roots.append(named[entry])
        else:
            raise ValueError(
                f"{op}: exclude names {entry!r}, which is not in model.named_modules()"
            )
    excluded = {id(module) for root in roots for module in root.modules()}
    return [layer for layer in model.modules() if id(layer) not in excluded]


def convert_layer(layer: nn.Module) -> None:
    """Convert one layer if it is exactly a stock class that we cover."""
    if any(type(layer) is cls for cls in CONVERTIBLE) and "forward" not in vars(layer):
        mark(layer)


def revert_layer(layer: nn.Module) -> None:
    vars(layer).pop(FUSED, None)
    if CHOSEN not in vars(layer):
        vars(layer).pop(MARK, None)


def convert(model: Model, *, exclude: Exclusion | Iterable[Exclusion] = ()) -> Model:
    """Make layers keep less for backward, in place, and return the model.

    Args:
        model: any module. Its types, parameters, hooks, mode and ``state_dict`` stay as they are.
        exclude: names from ``named_modules()``, or classes, to leave with all inside them.

    >>> import torch
    >>> model = convert(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))
    >>> model(torch.ones(2)).add_(1).sum().backward()
    """
    for layer in _layers("convert", model, exclude):
        convert_layer(layer)
    layers = list(model.modules())
    marked = [m for m in layers if vars(m).get(MARK) and getattr(m, "p", None) != 0]
    is_one_stem = len(marked) == 1 and len(layers) > 10 and hasattr(marked[0], "weight")
    if not marked or is_one_stem:  # As a vision transformer's patch embedding is.
        warnings.warn(
            "safe_ops.convert() has changed no layer that would save memory. It covers ReLU and "
            "its relatives, dropout, pooling, and frozen convolutions and batch norms. For any "
            "other model, such as a transformer, try safe_ops.recompute().",
            RuntimeWarning,
            stacklevel=2,
        )
    return model


def fuse(model: Model, *, exclude: Exclusion | Iterable[Exclusion] = ()) -> Model:
    """Make each norm run on our kernels, fused with its activation, and return the model.

    It works in place, and takes ``exclude`` as :func:`convert` does. It warns if the model has no
    norm that it covers. The last digits of the outputs and gradients change.

    >>> import torch
    >>> model = fuse(nn.Sequential(nn.BatchNorm1d(2), nn.ReLU()))
    >>> model(torch.randn(4, 2)).sum().backward()
    """
    for layer in _layers("fuse", model, exclude):
        fuse_layer(layer)
    if not any(FUSED in vars(m) or isinstance(m, BatchNormAct) for m in model.modules()):
        warnings.warn(
            "safe_ops.fuse() has done nothing, since the model has no norm that it covers and that "
            f"is not excluded. It covers {', '.join(KINDS)}, but no subclass of them.",
            RuntimeWarning,
            stacklevel=2,
        )
    return model


def revert(model: Model) -> Model:
    """Undo :func:`convert` and :func:`fuse`, in place, and return the model.

    A ``SafeBatchNormAct2d``, or the like, becomes an ``nn.Sequential`` of its two stock layers.

    >>> revert(convert(nn.ReLU()))
    ReLU()
    """
    check_model("revert", model)
    for layer in model.modules():
        revert_layer(layer)
        if isinstance(layer, BatchNormAct):
            layer.become_stock()
    return model
