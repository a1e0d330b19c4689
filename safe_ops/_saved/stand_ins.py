"""Hooks that keep a tensor's shape, and hand backward unwritten memory in its place."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import _torch_internals as internals
from .._kernels import layout


def _stand_in(tensor: Tensor) -> Callable[[], Tensor]:
    shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
    strides = tensor.stride()
    if not layout.is_dense(tensor):
        strides = tuple(layout.dense_strides(shape, layout.order_of(tensor)))
    return lambda: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _checked(tensor: Tensor) -> Callable[[], Tensor]:
    """Keep a tensor with the version check that hooks would otherwise switch off."""
    tensor, version = tensor.detach(), internals.version_of(tensor)

    def restore() -> Tensor:
        if internals.version_of(tensor) != version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by "
                f"an inplace operation: a frozen layer's tensor of shape {list(tensor.shape)} "
                f"is at version {internals.version_of(tensor)}; expected version {version} instead."
            )
        return tensor

    return restore


@internals.never_compiled
def _unpack(restore: Callable[[], Tensor]) -> Tensor:
    return restore()


def run_without(op: Callable[[], Tensor], input: Tensor) -> Tensor:
    """Run op, keeping neither input nor any other tensor that needs a gradient."""
    outer, identity = internals.top_hooks(), id(input)
    is_running = True

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if is_running and (tensor.requires_grad or id(tensor) == identity):
            return _stand_in(tensor)
        if outer is None:
            return _checked(tensor)
        packed = outer[0](tensor)
        return lambda: outer[1](packed)

    internals.never_compiled(pack)
    try:  # An interrupt is raised only after a call, so it cannot part these two.
        internals.push_hooks(pack, _unpack)
        return op()
    finally:
        is_running = False  # Should the hooks be left behind all the same, they drop nothing.
        internals.pop_hooks()
