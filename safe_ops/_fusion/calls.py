"""Runs a marked norm on our kernels, with its activation where the model's structure shows that.

Any other activation finds the norm from the tensor that it receives: see Note [Activations that
come later] in csrc/ops/norm.h.
"""

import contextlib
import functools
import types
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from .. import _torch as internals
from .. import functional
from .._ops import node, norm
from .._ops.forwards import has_own_forward, runs_stocks_forward
from .._torch import hooks

FUSED = "_safe_ops_fused"  # The attribute of a marked norm. Pickles hold this name.

_LAYERS = nn.modules.activation
# Each activation, with its name and the op that its forward looks up in torch.nn.functional.
ACTIVATIONS: dict[type[nn.Module], tuple[str, str]] = {
    _LAYERS.ReLU: ("relu", "relu"),
    _LAYERS.ReLU6: ("relu6", "hardtanh"),
    _LAYERS.LeakyReLU: ("leaky_relu", "leaky_relu"),
    _LAYERS.SiLU: ("silu", "silu"),
    _LAYERS.Hardswish: ("hardswish", "hardswish"),
    _LAYERS.GELU: ("gelu", "gelu"),
    _LAYERS.Mish: ("mish", "mish"),
}
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


class Activation(NamedTuple):
    name: str | None = None
    slope: float = 0.0
    inplace: bool = False
    layers: int = 0  # How many layers it stands for, with any nn.Identity before it.


_NONE = Activation()
# By layer, the extension's record of what has become of its outputs.
_records: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def _is_unreplaced(name: str) -> bool:
    """Whether this function of ``torch.nn.functional`` is stock's, or one of ours."""
    function = getattr(F, name)
    if isinstance(function, types.BuiltinFunctionType):
        return function.__name__ == name
    home = getattr(function, "__globals__", None)
    return home is vars(F) or home is vars(functional)


def activation_in(layers: Sequence[Any], start: int = 0) -> Activation:
    """The one that these layers come to, if nothing would miss their calls."""
    for place in range(start, len(layers)):
        layer = layers[place]
        name, op = ACTIVATIONS.get(type(layer), (None, ""))
        if not ((name or type(layer) is nn.Identity) and runs_stocks_forward(layer)):
            break
        if name:
            if name == "relu6" and (layer.min_val, layer.max_val) != (0, 6):
                break
            if name == "gelu" and not (name := _GELUS.get(layer.approximate)):
                break
            slope = layer.negative_slope if name == "leaky_relu" else 0.0
            found = Activation(
                name, slope, bool(getattr(layer, "inplace", False)), place + 1 - start
            )
            return found if _is_unreplaced(op) else _NONE
    return _NONE


@functools.cache
def hear_activations() -> None:
    for _, op in ACTIVATIONS.values():
        for name in (op, f"{op}_"):
            hooks.PATCHED_OPS.install(name, None, functools.partial(node.ops.install_patch, name))


def try_norm(layer: Any, input: Any, activation: Activation = _NONE) -> Tensor | None:
    """A marked layer's result, or None where its stock forward should run."""
    mark = vars(layer)[FUSED]
    if (
        type(layer) is not mark.cls
        or not norm.is_served(input)
        or input.dim() not in mark.kind.dims
    ):
        return None
    if not (has_own_forward(layer) and all(map(_is_unreplaced, mark.kind.calls))):
        return None
    if not internals.are_calls_unwatched():
        return None
    if (record := _records.get(layer)) is None:
        hear_activations()
        record = _records[layer] = node.ops.NormLayer()
    name, slope, inplace, _ = activation
    return mark.kind.run(layer, input, (name, slope, None, inplace, record))


def is_marked(layer: Any) -> bool:
    return getattr(layer, "__dict__", {}).get(FUSED) is not None


@internals.never_compiled
def run_norm(layer: Any, input: Any) -> Tensor | None:
    """For the layer's own forward. That of timm ends with two children."""
    if not vars(layer)[FUSED].kind.has_activation:
        return try_norm(layer, input)
    activation = activation_in((layer.drop, layer.act))
    out = try_norm(layer, input, activation)
    return out if out is None or activation.name else layer.act(layer.drop(out))


@internals.never_compiled
def try_pair(layers: list[Any], place: int, input: Any) -> tuple[Tensor | None, int]:
    """For a container that calls these in turn. It gives the result, and how many layers ran."""
    layer = layers[place]
    if is_marked(layer) and not vars(layer)[FUSED].kind.has_activation:
        activation = activation_in(layers, place + 1)
        if activation.name and runs_stocks_forward(layer):
            return try_norm(layer, input, activation), 1 + activation.layers
    return None, 0


@internals.never_compiled
def holds_a_marked_norm(container: nn.Module) -> bool:
    return any(map(is_marked, internals.children_table(container).values()))


@contextlib.contextmanager
def recording() -> Iterator["weakref.WeakKeyDictionary[nn.Module, Any]"]:
    """Give the layers that run in this block new records, each with ``ran`` and ``activated``."""
    global _records
    outer, _records = _records, weakref.WeakKeyDictionary()
    try:
        yield _records
    finally:
        _records = outer
