"""Lets a linear op keep its input's shape instead of its input.

Average pooling, reflection padding, a convolution with a frozen weight and a frozen
batch norm in eval mode are affine in everything that needs a gradient. Their backward
takes the saved input and reads only its shape. So the stock op runs, with its own
autograd node, under hooks that swap that input for unwritten memory.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import _torch_internals as internals
from .._saved import stand_ins
from .routing import Route, is_recording, route


def is_frozen(*tensors: Tensor | None) -> bool:
    return not any(tensor is not None and tensor.requires_grad for tensor in tensors)


def without_input(op: Callable[[], Tensor], input: Any, *constants: Tensor | None) -> Tensor:
    """Run an op that is affine in input and in any of the constants that need a gradient."""
    present = [tensor for tensor in constants if tensor is not None]
    if (
        route(input, *present) is not Route.EAGER
        or not is_recording(input, *present)
        or not internals.hooks_are_allowed()
    ):
        return op()
    return stand_ins.run_without(op, input)
