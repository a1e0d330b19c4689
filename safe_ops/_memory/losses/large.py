"""What the loss kernels share: which calls they take, and how they hold a tensor."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ... import _torch as internals
from ..._ops.routing import Route, is_recording, route
from ..._saved import stack

# Below this a Python call, or on a GPU a few more launches, would cost more than is saved.
FEWEST_BYTES = {"cpu": 2 << 20, "cuda": 32 << 20}
CPU_PIECE_BYTES = 1 << 20  # A piece should stay in cache.
FEWEST_PIECES = 16


def dropper_for(large: Tensor, *others: Tensor) -> stack.Dropper | None:
    """That of the running ``recompute()``, if this is an eager call that is worth taking."""
    dropper = stack.dropper() if internals.running_backward() < 0 else None
    if not (dropper and is_recording(large, *others)) or route(large, *others) is not Route.EAGER:
        return None
    is_alike = all(other.device == large.device for other in others)
    return dropper if is_alike and large.nbytes >= FEWEST_BYTES[large.device.type] else None


def is_widened(tensor: Tensor) -> bool:
    """Whether autocast may cast it for the ops that a kernel of ours calls, and not for stock's."""
    return tensor.itemsize == 2 and torch.is_autocast_enabled(tensor.device.type)


def is_row_major(tensor: Tensor) -> bool:
    """Whether it leaves the result of a pointwise op contiguous."""
    steps = (step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)
    return all(outer > inner for outer, inner in itertools.pairwise(filter(None, steps)))


def may_work_in_place(*grads: Tensor) -> bool:
    """In backward: whether nothing differentiates or batches the ops, or expects another layout."""
    is_plain = not torch.is_grad_enabled() and route(*grads) is Route.EAGER
    return is_plain and all(map(is_row_major, grads))


class Held:
    """The values of a tensor that stock does not save, and that may therefore be overwritten."""

    __slots__ = ("_copy", "_held")  # A guard need not look in here.

    def __init__(self, dropper: stack.Dropper, tensor: Tensor) -> None:
        self._held: Any = dropper.hold(tensor)
        self._copy = None if self._held else tensor.clone()

    def take(self) -> Tensor:
        """The values, in memory that the caller may overwrite."""
        held, copy, is_last = self._held, self._copy, not internals.backward_keeps_graph()
        if is_last:
            self._held = self._copy = None
        if copy is not None:
            return copy if is_last else copy.clone()
        if held is None:
            raise RuntimeError("recompute: a backward that failed has used up the input of a loss.")
        return held.take(is_last)
