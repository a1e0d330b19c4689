"""The saved tensors that stock's own ops write to.

The native engine knows the forward ops among these by op and argument: see
csrc/torch_assumptions.h.
"""

from collections.abc import Callable
from typing import Any

from .. import _torch as internals
from .._autograd import slots
from .records import Record

_STATISTICS = ("running_mean", "running_var")
# In training, batch norm updates its statistics and never reads them back. RReLU saves its
# noise blank and then fills it. Either way, backward is to get the tensor as it is.
_SLOTS = {
    "NativeBatchNormBackward0": _STATISTICS,
    "NativeBatchNormLegitBackward0": _STATISTICS,
    "BatchNormWithUpdateBackward0": _STATISTICS,
    "CudnnBatchNormBackward0": _STATISTICS,
    "MiopenBatchNormBackward0": _STATISTICS,
    # A backward with create_graph=True saves them again.
    "NativeBatchNormBackwardBackward0": _STATISTICS,
    "CudnnBatchNormBackwardBackward0": _STATISTICS,
    "MiopenBatchNormBackwardBackward0": _STATISTICS,
    "BatchNormBackwardBackward0": _STATISTICS,
    "RreluWithNoiseBackward0": ("noise",),
    "RreluWithNoiseBackward1": ("noise",),
}


def _holds(packed: Any, record: Record) -> bool:
    # A guard packs a record alone, or first in a tuple, or as an object's attribute.
    first = packed[0] if isinstance(packed, tuple) else packed
    return getattr(first, "record", first) is record


def is_exempt(record: Record, has_died: bool, may_look: Callable[[], bool]) -> bool | None:
    """Whether the running node is unpacking one of these. None if that cannot be told.

    Statistics are looked for only if may_look() agrees, as their copy would serve as well.
    """
    if record.requires_grad or record.is_parameter:
        return False
    # Statistics are a vector. The noise is the op's own, and so has died with the call.
    is_internal = has_died and not record.version_moved()
    if not is_internal and not (len(record.shape) == 1 and may_look()):
        return False
    outer = internals.running_node()
    node = internals.inner_node(outer)
    if node is None:
        return None if outer is not None and is_internal else False
    names = _SLOTS.get(type(node).__name__, ())
    if not names or type(node) is not internals.node_type(type(node).__name__):
        return False
    if "noise" in names and record.version_moved():
        return False
    packed = [slot.data for name in names for slot in slots.of(node, name)]
    if any(data is slots.HIDDEN for data in packed):  # Then go by the version, as stock does.
        return internals.is_in_training(node) and not record.version_moved()
    return internals.is_in_training(node) and any(_holds(data, record) for data in packed)
