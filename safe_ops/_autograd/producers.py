"""Hands one of stock's nodes a copy of what it has saved, so that this may be overwritten.

That takes away the node's check, as a mask does. So the tensor is watched, by Note [Unchecked
readers] in readers.py.
"""

from typing import Any

from torch import Tensor

from .. import _torch as internals
from . import slots
from .owners import is_foreign, owner_of
from .readers import Watch
from .tensors import storage_of


def _holds(packed: Any, storage: int) -> bool:
    """Whether what a slot holds shares this storage, as far as can be seen."""
    if isinstance(packed, list | tuple):
        return any(_holds(part, storage) for part in packed)
    kept = getattr(packed, "tensor", packed)
    return storage_of(kept) == storage or getattr(packed, "storage", None) == storage


def _do_its_hooks_allow_it(slot: Any) -> bool:
    owner = owner_of(slot.unpack_hook)
    return owner is not None and slot.data is not slots.HIDDEN and owner.allow_overwrite(slot.data)


@internals.never_compiled
def copy_for_producer(input: Tensor) -> None:
    """Hand a copy of input to the node that made it, if that node saved it."""
    base, storage = internals.base_of(input), storage_of(input)
    node: Any = base.grad_fn
    for name in internals.slot_names(node.__class__):
        for slot in slots.of(node, name):
            # checkpoint's hooks hold nothing until they recompute, when this runs again.
            is_needed = name == "result" and slot.data is not None
            unpack = slot.unpack_hook
            if unpack in (_restore, _restore_if_overwritten):
                continue
            if not (is_needed or _holds(slot.data, storage or -1)):
                continue
            if slot.data is slots.HIDDEN and unpack is not None and not is_foreign(unpack):
                continue  # The guard, or recompute(), treats the write as it does stock's.
            if unpack is None:
                # Reading raises if the value is already stale, which a hook would hide.
                internals.unpack_slots(node, name)
                slot.register_hooks(_copy, _restore)
            elif not _do_its_hooks_allow_it(slot):
                raise RuntimeError(
                    f"safe_ops cannot write in place to the output that {node.name()} saved: "
                    "saved-tensor hooks, such as those of checkpoint or save_on_cpu, hold it, "
                    "so the write could corrupt its gradient unseen. Pass inplace=False."
                )
            if not is_foreign(unpack):
                Watch(input, unpack, is_input=True).check_before(node)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _restore(copy: Tensor) -> Tensor:
    return copy


def _restore_if_overwritten(packed: tuple[Tensor, Tensor, Watch]) -> Tensor:
    live, copy, watch = packed
    watch.check()
    return copy if watch.is_overwritten() else live


def copy_in_graph(node: Any) -> list[tuple[Tensor, Watch]]:
    """Let what a node has saved be overwritten, while a compiler traces. Return those tensors.

    The compiler removes each copy that backward does not use, which leaves stock's graph.
    """
    saved = []
    for name in internals.slot_names(node.__class__):

        def pack(tensor: Tensor, is_input: bool = name != "result") -> tuple[Tensor, Tensor, Watch]:
            saved.append((tensor.detach(), Watch(tensor, None, is_input=is_input)))
            return saved[-1][0], _copy(tensor), saved[-1][1]

        for slot in slots.of(node, name):
            if slot.unpack_hook is None and slot.data is not None:
                slot.register_hooks(pack, _restore_if_overwritten)
    return saved
