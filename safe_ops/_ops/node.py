"""The ops of csrc/ops/node.h, which run the ordinary eager call with no Python on the way.

For any call that is not plainly in order, each writes nothing and returns None. Dynamo
cannot trace them.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import _torch as internals
from .._autograd import reader_hooks, readers
from .._autograd.producers import spare_producer
from .._kernels import native
from .._kernels.formulas import FORMULAS
from .._kernels.interface import Window
from .autograd import anchors_of, apply_mask
from .fill import clear_filled
from .norm_gradients import norm_gradients
from .pooling import unpool
from .scatter import clear_winners


@internals.never_compiled
def _apply_mask(
    grad: Tensor, mask: Tensor, order: Tensor, formula: str, a: float, inputs: list[Tensor]
) -> Tensor:
    return apply_mask(grad, mask, order, formula, a, anchors_of(*inputs))


@internals.never_compiled
def _clear_filled(grad: Tensor, packed: Tensor, shape: list[int]) -> Tensor:
    return clear_filled(grad, packed, shape)


@internals.never_compiled
def _clear_winners(grad: Tensor, index: Tensor, dim: int) -> Tensor:
    return clear_winners(grad, index, dim)


@internals.never_compiled
def _unpool(
    grad: Tensor,
    packed: Tensor,
    order: Tensor,
    window: Window,
    size: list[int],
    relu: bool,
    inputs: list[Tensor],
) -> Tensor:
    options = [value for pair in window for value in pair]
    return unpool(grad, packed, order, options, size, relu, anchors_of(*inputs))


@functools.cache
def connect(extension: Any) -> None:
    """Give the nodes the rare cases that they leave to Python."""
    global ops
    extension.set_node_callbacks(
        spare_producer,
        internals.slot_names,
        _apply_mask,
        _clear_filled,
        _clear_winners,
        _unpool,
        norm_gradients,
    )
    reader_hooks.install()
    extension.connect_readers(readers.judge)
    for row in FORMULAS.values():
        extension.describe_stock(row.name, *row.saves, row.result, row.follows_grad)
    ops = extension


def _decline(*_: Any) -> None:
    return None


class _Unconnected:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        if native.loaded() is None:
            return _decline
        connect(native.loaded())
        return getattr(ops, name)


ops: Any = _Unconnected()
