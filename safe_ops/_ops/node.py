"""The C++ autograd node, which runs the ordinary eager call with no Python on the way."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import _torch_internals as internals
from .._kernels import native
from .._saved.producers import spare_producer
from .autograd import anchor_to, apply_mask


@internals.never_compiled
def _apply_mask(
    grad: Tensor, mask: Tensor, order: Tensor, formula: str, a: float, inputs: list[Tensor]
) -> Tensor:
    return apply_mask(grad, mask, order, formula, a, anchor_to(*inputs))


def connect(extension: Any) -> None:
    """Give the node the two rare cases that it leaves to Python."""
    global attempt
    extension.set_node_callbacks(spare_producer, internals.slot_names, _apply_mask)
    attempt = extension.activate


def _connect_first(*arguments: Any) -> Tensor | None:
    extension = native.loaded()
    if extension is None:
        return None
    connect(extension)
    return attempt(*arguments)


# (formula, input, inplace, operand, *constants) -> the result. For any call that is not
# plainly in order it writes nothing and returns None. Dynamo cannot trace it.
attempt: Callable[..., Tensor | None] = _connect_first
