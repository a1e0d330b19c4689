"""Makes ``ctx.saved_tensors`` return the very objects that were saved, as it does in stock.

Under any saved-tensor hooks, autograd unpacks into a new tensor. A fused backward that adds to
``weight.grad``, or reads ``weight.main_grad``, would then reach a throwaway object.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch as internals
from .._autograd.graph import OwnHook
from .._autograd.tensors import storage_of
from .._torch import hooks
from . import stack

_ORIGINALS = "safe_ops_originals"  # On the ctx.


class _Original(NamedTuple):
    leaf: Tensor | None  # Any other tensor is not held, or recompute() could not let it go.
    attributes: dict[str, Any]


def _original(tensor: Any) -> _Original | None:
    if not isinstance(tensor, Tensor):
        return None
    is_held = isinstance(tensor, torch.nn.Parameter) or (tensor.is_leaf and tensor.requires_grad)
    return _Original(tensor if is_held else None, vars(tensor)) if is_held or vars(tensor) else None


def _is_same_memory(a: Tensor, b: Tensor) -> bool:
    return storage_of(a) == storage_of(b) != 0 and a.is_set_to(b)


def _as_saved(ctx: Any, unpacked: Tensor, original: _Original) -> Tensor:
    leaf = original.leaf
    if leaf is not None and _is_same_memory(leaf, unpacked):
        return leaf
    unpacked.__dict__ = original.attributes
    if leaf is None or not (
        leaf.requires_grad and unpacked.is_leaf and leaf.shape == unpacked.shape
    ):
        return unpacked
    # This is the copy of a weight that has been overwritten. It stands in for the weight's .grad.
    unpacked.grad = given = leaf.grad

    def pass_on(*_: Any) -> None:
        handle.remove()
        if unpacked.grad is not given:
            leaf.grad = unpacked.grad

    if internals.running_backward() >= 0:
        handle = ctx.register_hook(OwnHook(pass_on))
    return unpacked


def _saved_tensors(stock: Callable[[Any], tuple[Any, ...]], ctx: Any) -> tuple[Any, ...]:
    tensors, originals = stock(ctx), vars(ctx).get(_ORIGINALS, ())
    if len(originals) != len(tensors):
        return tensors
    with internals.without_torch_function():
        return tuple(
            tensor if original is None else _as_saved(ctx, tensor, original)
            for tensor, original in zip(tensors, originals, strict=True)
        )


def _save_for_backward(stock: Callable[..., None], ctx: Any, *tensors: Any) -> None:
    stock(ctx, *tensors)
    if torch.compiler.is_dynamo_compiling() or not stack.has_only_our_hooks():
        return
    with internals.without_torch_function():
        originals = list(map(_original, tensors))
    if any(originals) or _ORIGINALS in vars(ctx):
        vars(ctx)[_ORIGINALS] = originals
        hooks.SAVED_TENSORS_PROPERTY.install(type(ctx), _saved_tensors)


def install() -> list[hooks.Hook]:
    hooks.SAVE_FOR_BACKWARD.install(_save_for_backward)
    return [hooks.SAVE_FOR_BACKWARD, hooks.SAVED_TENSORS_PROPERTY]
