"""Hooks that keep a tensor's shape, and hand backward unwritten memory in its place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch as internals
from .._kernels import layout
from .owners import is_foreign
from .readers import Watch
from .tensors import storage_of

# Outer hooks get this in the place of a tensor that is not kept. A checkpoint matches its two runs
# by counting what they save, and only one of them may be lean.
with torch.inference_mode(False):
    _NOTHING = torch.empty(0, device="cpu")


def _stand_in(tensor: Tensor, unpack: Any) -> Callable[[], Tensor]:
    shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
    strides = tensor.stride()
    if not layout.is_dense(tensor):
        strides = tuple(layout.dense_strides(shape, layout.order_of(tensor)))
    watch = None if is_foreign(unpack) else Watch(tensor, unpack, is_input=True)

    def restore() -> Tensor:
        if watch:
            watch.check()
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return restore


def overwritten(dtype: torch.dtype, shape: torch.Size, details: str) -> RuntimeError:
    """Stock's error. Looking at each tensor's own node would not be free, so it names the saver."""
    node = internals.running_node()
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: [{dtype} {list(shape)}]{f', which {node.name()} needs,' if node else ''} "
        f"{details}. Hint: safe_ops.diagnose() finds the line."
    )


class Checked:
    """Keeps a tensor as stock does, with the version check that hooks switch off."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = (
            tensor if internals.base_of(tensor) is tensor and tensor.is_leaf else tensor.detach()
        )
        self._version, self.storage = internals.version_of(tensor), storage_of(tensor)

    def __call__(self) -> Tensor:
        if (version := internals.version_of(self.tensor)) != self._version:
            details = f"is at version {version}; expected version {self._version} instead"
            raise overwritten(self.tensor.dtype, self.tensor.shape, details)
        return self.tensor

    def storages(self) -> list[tuple[int, int]]:
        return [(self.storage, self.tensor.untyped_storage().nbytes())] if self.storage else []


@internals.never_compiled
def _unpack(restore: Callable[[], Tensor]) -> Tensor:
    return restore()


def run_without(op: Callable[[], Tensor], input: Tensor) -> Tensor:
    """Run op, keeping neither input nor any other tensor that needs a gradient."""
    outer, identity = internals.top_hooks(), id(input)
    is_running = True

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if is_running and (tensor.requires_grad or id(tensor) == identity):
            if outer is not None:
                outer[0](_NOTHING)
            return _stand_in(tensor, outer and outer[1])
        if outer is None:
            return Checked(tensor)
        packed = outer[0](tensor)
        return lambda: outer[1](packed)

    internals.never_compiled(pack)
    try:  # An interrupt is raised only after a call, so it cannot part these two.
        internals.push_hooks(pack, _unpack)
        return op()
    finally:
        is_running = False  # Should the hooks be left behind all the same, they drop nothing.
        internals.pop_hooks()
