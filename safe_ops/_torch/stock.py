"""Stock's functions, as they were when this package was imported.

Users assign ours to their names, as in ``F.relu = safe_ops.relu``. A fallback that looked a name up
when it was called would then call itself.
"""

import torch
from torch import Tensor
from torch import relu as rectify
from torch import relu_ as rectify_
from torch.nn.functional import (
    batch_norm,
    dropout,
    hardswish,
    hardtanh,
    leaky_relu,
    max_pool2d,
    relu6,
    silu,
    threshold,
)
from torch.nn.functional import relu as functional_relu

__all__ = [
    "NORM_ACTIVATIONS",
    "activation_named",
    "batch_norm",
    "dropout",
    "functional_relu",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "max_pool2d",
    "rectify",
    "rectify_",
    "relu",
    "relu6",
    "silu",
    "threshold",
]


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """``F.relu`` itself looks up ``torch.relu``, so it is only called for a subclass or a mode."""
    if torch.overrides.has_torch_function((input,)):
        return functional_relu(input, inplace)
    return rectify_(input) if inplace else rectify(input)


NORM_ACTIVATIONS = ("relu", "relu6", "leaky_relu", "silu", "hardswish", None)


def activation_named(input: Tensor, name: str | None, negative_slope: float) -> Tensor:
    if name is None:
        return input
    if name == "leaky_relu":
        return leaky_relu(input, negative_slope)
    if name == "silu":
        return silu(input)
    if name == "hardswish":
        return hardswish(input)
    return relu6(input) if name == "relu6" else rectify(input)
