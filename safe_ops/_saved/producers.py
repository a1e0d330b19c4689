"""Hands a node a copy of the output that it saved, just before our op overwrites it."""

from torch import Tensor

from .. import _torch_internals as internals
from . import hooks


@internals.never_compiled
def spare_producer(input: Tensor) -> None:
    """Hand a copy of input to the node that made it, if that node saved it."""
    node = internals.base_of(input).grad_fn
    slot = internals.result_slot(node)
    if node is None or slot is None:
        return
    if slot.unpack_hook is None:
        if slot.data is not None:  # Else backward has already released it.
            # Reading raises if the value is already stale, which a hook would hide.
            internals.saved_result(node)
            slot.register_hooks(_copy, _restore)
    elif slot.unpack_hook is not _restore and not hooks.claim(slot):
        raise RuntimeError(
            f"safe_ops cannot write in place to the output that {node.name()} saved: "
            "saved-tensor hooks, such as those of checkpoint or save_on_cpu, hold it, so "
            "the write could corrupt its gradient unseen. Pass inplace=False."
        )


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _restore(copy: Tensor) -> Tensor:
    return copy
