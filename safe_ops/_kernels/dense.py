"""With no extension, the commonest call without the operators: an activation of a dense CPU tensor.

It declines under saved-tensor hooks. So no mask of its own is ever recomputed in another layout,
and the order of its bits need not be saved.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _torch as internals
from . import backends, vectorised
from .formulas import FORMULAS

_LARGEST = torch.finfo(torch.float32).max


def _is_plain(tensor: Any) -> bool:
    if type(tensor) is not Tensor or not internals.is_unwatched_cpu_tensor(tensor):
        return False
    return tensor.untyped_storage().nbytes() >= tensor.nbytes  # It may have been freed.


def takes(input: Any, *constants: Any) -> bool:
    if not (backends.is_cpu_plain() and _is_plain(input) and input.requires_grad):
        return False
    if not torch.is_grad_enabled() or internals.may_have_hooks():
        return False
    if input.dtype not in (torch.float32, torch.float64) or not input.numel():
        return False
    if not (input.is_contiguous() or input.is_contiguous(memory_format=torch.channels_last)):
        return False
    return all(type(c) in (int, float) and abs(c) <= _LARGEST for c in constants)


def takes_gradient(grad: Tensor) -> bool:
    return not (torch.compiler.is_dynamo_compiling() or torch.is_grad_enabled()) and _is_plain(grad)


def activate(
    input: Tensor, formula: str, a: float, b: float, inplace: bool
) -> tuple[Tensor, Tensor]:
    """The result and its mask."""
    out = FORMULAS[formula].empty_result(input, None)
    flags: Any = vectorised.FORMS[formula](input, None, a, b, None, out)
    mask = vectorised.packed(flags.as_strided((flags.numel(),), (1,))).byte()
    if inplace:  # This comes last, so that running out of memory loses nothing.
        input.data.copy_(out)  # It has a version counter of its own.
    return input if inplace else out, mask


def apply_mask(
    grad: Tensor, mask: Tensor, strides: tuple[int, ...], formula: str, a: float
) -> Tensor:
    gate = vectorised.unpacked(mask).as_strided(grad.shape, strides).type(grad.dtype)
    vectorised.FORMS[formula](grad, None, a, a, gate, gate)
    return gate
