"""Lets a linear op keep its input's shape instead of its input.

Average pooling, reflection padding, a convolution with a frozen weight and a frozen
batch norm in eval mode are affine in everything that needs a gradient. Their backward
takes the saved input and reads only its shape. So the stock op runs, with its own
autograd node, under hooks that swap that input for unwritten memory.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _layout, _private
from ._routing import Route, is_recording, route


def is_frozen(*tensors: Tensor | None) -> bool:
    return not any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _stand_in(tensor: Tensor) -> Callable[[], Tensor]:
    shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
    strides = tensor.stride()
    if not _layout.is_dense(tensor):
        strides = tuple(_layout.dense_strides(shape, _layout.order_of(tensor)))
    return lambda: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _checked(tensor: Tensor) -> Callable[[], Tensor]:
    """Keep a tensor with the version check that hooks would otherwise switch off."""
    tensor, version = tensor.detach(), _private.version_of(tensor)

    def restore() -> Tensor:
        if _private.version_of(tensor) != version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by "
                f"an inplace operation: a frozen layer's tensor of shape {list(tensor.shape)} "
                f"is at version {_private.version_of(tensor)}; expected version {version} instead."
            )
        return tensor

    return restore


@_private.never_compiled
def _unpack(restore: Callable[[], Tensor]) -> Tensor:
    return restore()


def without_input(op: Callable[[], Tensor], input: Any, *constants: Tensor | None) -> Tensor:
    """Run an op that is affine in input and in any of the constants that need a gradient."""
    present = [tensor for tensor in constants if tensor is not None]
    if (
        route(input, *present) is not Route.EAGER
        or not is_recording(input, *present)
        or not _private.hooks_are_allowed()
    ):
        return op()
    outer, identity = _private.top_hooks(), id(input)

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if tensor.requires_grad or id(tensor) == identity:
            return _stand_in(tensor)
        if outer is None:
            return _checked(tensor)
        packed = outer[0](tensor)
        return lambda: outer[1](packed)

    _private.push_hooks(_private.never_compiled(pack), _unpack)
    try:
        return op()
    finally:
        _private.pop_hooks()
