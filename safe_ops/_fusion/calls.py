"""Runs a marked norm on our kernels, with its activation where the model's structure shows that.

Any other marked norm runs alone. A ReLU or a relative that receives its output, or a sum with it,
is then the ordinary masked op: csrc/ops/patch.cpp sees to that.
"""

import contextlib
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from .. import _torch as internals
from .. import functional
from .._autograd.owners import is_foreign
from .._kernels.activations import ACTIVATIONS, NO_ACTIVATION, OP_OF_LAYER, Activation, recognise
from .._ops import node, norm
from .._ops.forwards import has_own_forward, runs_stocks_forward
from .._ops.routing import takes_from_stock
from .._torch import hooks
from . import modes

FUSED = "_safe_ops_fused"  # The attribute of a marked norm. Pickles hold this name.

_ran: dict[nn.Module, bool] | None = None  # See recording().


def _is_unreplaced(name: str) -> bool:
    """Whether this function of ``torch.nn.functional`` is stock's, or one of ours."""
    function = getattr(F, name)
    if isinstance(function, types.BuiltinFunctionType):
        return function.__name__ == name
    home = getattr(function, "__globals__", None)
    return home is vars(F) or home is vars(functional)


def activation_in(layers: Sequence[Any], start: int = 0) -> tuple[Activation, int]:
    """The one that these layers come to, if nothing would miss their calls, and their number."""
    for place in range(start, len(layers)):
        layer = layers[place]
        op = OP_OF_LAYER.get(type(layer))
        if not ((op or type(layer) is nn.Identity) and runs_stocks_forward(layer)):
            break
        if op:
            found = _is_unreplaced(op) and recognise(op, vars(layer))
            return (found, place + 1 - start) if found else (NO_ACTIVATION, 0)
    return NO_ACTIVATION, 0


def _joinable_activation(layers: Sequence[Any], start: int = 0) -> tuple[Activation, int]:
    """Inside a checkpoint there is none, since a hook on a layer may be gone by its second run."""
    if any(modes.count()) or is_foreign(internals.active_unpack_hook()):
        return NO_ACTIVATION, 0
    return activation_in(layers, start)


@internals.never_compiled
def _after_norm(op: str, input: Tensor, *constants: Any) -> Tensor | None:
    """An activation of a marked norm's output, or None where stock's should run."""
    name, inplace = op.removeprefix("aten::").removesuffix("_"), op.endswith("_")
    is_in_order = name != "hardtanh" or constants[0] <= constants[1]
    if modes.count()[1] or not (takes_from_stock(input, inplace, *constants) and is_in_order):
        return None
    return getattr(functional, name)(input, *constants, inplace)


@functools.cache
def hear_activations() -> None:
    node.ops.connect_fusion(_after_norm)
    for formula, row in ACTIVATIONS.items():
        for op in () if Activation(formula).is_smooth() else (row.op, f"{row.op}_"):
            hooks.PATCHED_OPS.install(op, None, functools.partial(node.ops.install_patch, op))


def try_norm(layer: Any, input: Any, activation: Activation = NO_ACTIVATION) -> Tensor | None:
    """A marked layer's result, or None where its stock forward should run."""
    mark = vars(layer)[FUSED]
    if not (type(layer) is mark.cls and norm.is_served(input) and input.dim() in mark.kind.dims):
        return None
    if modes.count()[0] or not (
        has_own_forward(layer) and all(map(_is_unreplaced, mark.kind.calls))
    ):
        return None
    hear_activations()
    out = mark.kind.run(layer, input, activation)
    if _ran is not None and out is not None:
        _ran[layer] = activation is not NO_ACTIVATION
    return out


def is_marked(layer: Any) -> bool:
    return getattr(layer, "__dict__", {}).get(FUSED) is not None


@internals.never_compiled
def run_norm(layer: Any, input: Any) -> Tensor | None:
    """For the layer's own forward. That of timm ends with two children."""
    if not vars(layer)[FUSED].kind.has_activation:
        return try_norm(layer, input)
    activation, count = _joinable_activation((layer.drop, layer.act))
    out = try_norm(layer, input, activation)
    return out if out is None or count else layer.act(layer.drop(out))


@internals.never_compiled
def try_pair(layers: list[Any], place: int, input: Any) -> tuple[Tensor | None, int]:
    """For a container that calls these in turn. It gives the result, and how many layers ran."""
    layer = layers[place]
    if is_marked(layer) and not vars(layer)[FUSED].kind.has_activation:
        activation, count = _joinable_activation(layers, place + 1)
        if count and runs_stocks_forward(layer):
            return try_norm(layer, input, activation), 1 + count
    return None, 0


@internals.never_compiled
def holds_a_marked_norm(container: nn.Module) -> bool:
    return any(map(is_marked, internals.children_table(container).values()))


@contextlib.contextmanager
def recording() -> Iterator[dict[nn.Module, bool]]:
    """Give the layers that our kernels run in this block, and whether each had its activation."""
    global _ran
    outer, _ran = _ran, {}
    try:
        yield _ran
    finally:
        _ran = outer
