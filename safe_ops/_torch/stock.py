"""Stock's functions, as they were when this package was imported.

Users assign ours to their names, as in ``F.relu = safe_ops.relu``. A fallback that looked a name up
when it was called would then call itself.
"""

# ruff: noqa: F401
import torch
from torch import Tensor
from torch import relu as rectify
from torch import relu_ as rectify_
from torch.nn.functional import (
    batch_norm,
    dropout,
    gelu,
    group_norm,
    hardswish,
    hardtanh,
    leaky_relu,
    max_pool2d,
    mish,
    relu6,
    silu,
    threshold,
)
from torch.nn.functional import relu as functional_relu


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """``F.relu`` itself looks up ``torch.relu``, so it is only called for a subclass or a mode."""
    if torch.overrides.has_torch_function((input,)):
        return functional_relu(input, inplace)
    return rectify_(input) if inplace else rectify(input)
