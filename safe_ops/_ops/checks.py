"""Argument checks. Each runs before anything is written, and names the cause."""

from typing import Any

import torch
from torch import Tensor

from .. import _torch as internals
from .constants import plain


def check_tensor(op: str, name: str, value: Any) -> None:
    if not isinstance(value, Tensor) and not hasattr(type(value), "__torch_function__"):
        raise TypeError(f"{op}: {name} must be a Tensor, not {type(value).__name__}")


def check_device(op: str, name: str, tensor: Tensor, input: Tensor) -> None:
    if tensor.device != input.device:
        raise RuntimeError(
            f"{op}: input is on {input.device} but {name} is on {tensor.device}. "
            "Move them to the same device."
        )


def broadcast_shape(op: str, name: str, input: Tensor, other: Tensor, inplace: bool) -> list[int]:
    """The shape of the result. Only an out-of-place op can widen its input."""
    dims = max(input.dim(), other.dim())
    ours, theirs = ([1] * (dims - t.dim()) + list(t.shape) for t in (input, other))
    shape = [b if a == 1 else a for a, b in zip(ours, theirs, strict=True)]
    fits = all(b == 1 or b == size for b, size in zip(theirs, shape, strict=True))
    if not fits or (inplace and shape != list(input.shape)):
        raise RuntimeError(
            f"{op}: {name} of shape {list(other.shape)} does not broadcast "
            f"{'to' if inplace else 'with'} the input's shape {list(input.shape)}"
        )
    return shape


def checked_k(op: str, k: int, has_index: bool) -> int:
    k = plain(k)
    if not isinstance(k, int) or isinstance(k, bool):
        raise TypeError(f"{op}: k must be an int, not {type(k).__name__}")
    if k < 1:
        raise ValueError(f"{op}: k must be at least 1, not {k}")
    if has_index and k != 1:
        raise ValueError(f"{op}: index names the winners, so k={k} cannot be given with it")
    return k


def checked_dim(op: str, input: Tensor, dim: int, k: int) -> int:
    dim = plain(dim)
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise TypeError(f"{op}: dim must be an int, not {type(dim).__name__}")
    dims = max(input.dim(), 1)
    if not -dims <= dim < dims:
        raise IndexError(
            f"{op}: dim {dim} is out of range [{-dims}, {dims - 1}] for an input of "
            f"shape {list(input.shape)}"
        )
    if input.dim() and input.size(dim) == 0:
        raise IndexError(f"{op}: dim {dim} has size 0, so there is no winner to choose")
    if k > 1 and k > (size := input.size(dim) if input.dim() else 1):
        raise ValueError(f"{op}: k is {k}, but dim {dim} has size {size}")
    return dim % dims


def checked_index(op: str, input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The index, with the kept dimension."""
    if index.is_floating_point() or index.is_complex() or index.dtype == torch.bool:
        raise TypeError(f"{op}: index must hold integers, not {index.dtype}")
    check_device(op, "index", index, input)
    kept = index if index.dim() >= input.dim() else index.unsqueeze(min(dim, index.dim()))
    wanted = list(input.shape)
    if kept.dim() != input.dim() or any(
        d != dim and kept.size(d) != n for d, n in enumerate(wanted)
    ):
        dropped = wanted[:dim] + wanted[dim + 1 :]
        raise RuntimeError(
            f"{op}: index has shape {list(index.shape)}, but an input of shape {wanted} and "
            f"dim {dim} need {[*wanted[:dim], 1, *wanted[dim + 1 :]]} or {dropped}. "
            "The former may have any length along that dim."
        )
    return kept


def check_range(op: str, index: Tensor, size: int) -> None:
    outside = (index < 0) | (index >= size)
    if torch.compiler.is_dynamo_compiling() or index.is_cuda:
        # Reading the answer would stall the GPU, so fail on the device, as stock does.
        internals.assert_on_device(~outside.any(), f"{op}: index is out of range")
    elif outside.any():
        raise IndexError(f"{op}: index {index[outside][0].item()} is out of range [0, {size - 1}]")


def can_inspect(*tensors: Any) -> bool:
    """Whether shapes can be read. A tracer would record that, or fail on it."""
    return not internals.is_jit_tracing() and all(
        isinstance(tensor, Tensor) and not tensor.is_nested for tensor in tensors
    )
