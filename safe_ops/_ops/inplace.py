"""What must happen before an in-place op writes: the checks, and sparing the producer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _layout, _private

# The guards add a function here. Given a slot that they hooked, it sees to the copy and
# returns True.
guard_claims: list[Callable[[Any], bool]] = []


def prepare_write(op: str, input: Tensor, recording: bool) -> None:
    """Raise if input may not be overwritten. ``mark_dirty`` would check too late."""
    if input.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            "Inplace update to inference tensor outside InferenceMode is not allowed. "
            f"Clone the input of {op}, or pass inplace=False."
        )
    if _layout.may_overlap(input):
        raise RuntimeError(
            f"{op}: more than one element of the written-to tensor refers to a single "
            f"memory location (shape {list(input.shape)}, strides {list(input.stride())}). "
            "Clone the input, or pass inplace=False."
        )
    if not recording:
        return
    is_leaf = input.requires_grad and _private.base_of(input).is_leaf
    if is_leaf or _private.is_restricted_view(input):
        # Stock refuses this before it writes, and words the reason best.
        input.mul_(input.new_ones((), requires_grad=True))
    spare_producer(input)


@_private.never_compiled
def spare_producer(input: Tensor) -> None:
    """Hand a copy of input to the node that made it, if that node saved it."""
    node = _private.base_of(input).grad_fn
    slot = _private.result_slot(node)
    if node is None or slot is None:
        return
    if slot.unpack_hook is None:
        if slot.data is not None:  # Else backward has already released it.
            # Reading raises if the value is already stale, which a hook would hide.
            _private.saved_result(node)
            slot.register_hooks(_copy, _restore)
    elif slot.unpack_hook is not _restore and not any(f(slot) for f in guard_claims):
        raise RuntimeError(
            f"safe_ops cannot write in place to the output that {node.name()} saved: "
            "saved-tensor hooks, such as those of checkpoint or save_on_cpu, hold it, so "
            "the write could corrupt its gradient unseen. Pass inplace=False."
        )


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _restore(copy: Tensor) -> Tensor:
    return copy


# Dynamo cannot trace the sparing, so it is given an operator, which is opened up later,
# when AOTAutograd runs the graph with real autograd nodes.
_library = torch.library.Library("safe_ops", "FRAGMENT")
_library.define("overwrite_(Tensor(a!) input, Tensor values) -> ()")


@_private.never_compiled
def _overwrite(input: Tensor, values: Tensor) -> None:
    if torch.is_grad_enabled():
        spare_producer(input)
    input.copy_(values)


_library.impl("overwrite_", _overwrite, "CompositeImplicitAutograd")


def overwrite(input: Tensor, values: Tensor) -> Tensor:
    """Finish an in-place op under ``torch.compile``, which removes the copy again."""
    torch.ops.safe_ops.overwrite_.default(input, values)
    return input
