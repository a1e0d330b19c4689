"""The ops that ``torch.nn.functional`` lacks, spelt with stock's ops."""

from typing import Optional

import torch
from torch import Tensor
from torch.jit.annotations import BroadcastingList2

from .._torch.stock import (
    batch_norm,
    dropout,
    gelu,
    group_norm,
    hardswish,
    leaky_relu,
    max_pool2d,
    mish,
    rectify,
    rectify_,
    relu6,
    silu,
)


def masked_fill(input: Tensor, mask: Tensor, value: float, inplace: bool = False) -> Tensor:
    return input.masked_fill_(mask, value) if inplace else input.masked_fill(mask, value)


def masked_zero(input: Tensor, mask: Tensor, inplace: bool = False) -> Tensor:
    return masked_fill(input, mask, 0.0, inplace)


def winners(input: Tensor, dim: int, index: Tensor | None, k: int) -> Tensor:
    if index is not None:
        return index.long() if index.dim() == input.dim() else index.long().unsqueeze(dim)
    if k == 1:
        return input.argmax(dim, keepdim=True)
    # Unlike topk, a stable sort settles ties by index. A GPU's puts a negative NaN last.
    values = input.masked_fill(input.isnan(), float("nan")) if input.is_floating_point() else input
    return values.sort(dim=dim, descending=True, stable=True)[1].narrow(dim, 0, k)


def _zeros_with_gradient(input: Tensor) -> Tensor:
    """Zeros that pass their gradient to input, even where that is infinite.

    ``input - input.detach()`` is NaN there, and an exported graph can lose its ``detach()``.
    """
    wide = input + torch.zeros_like(input, dtype=torch.float32)
    numbers = torch.where(wide.isnan(), 0, wide)
    # This makes an infinity finite, and passes the gradient wherever its two arguments differ.
    finite = torch.nextafter(numbers, (numbers == 0).type_as(numbers))
    whole = finite + 9007199254740992.0  # From 2^53 on, every float is an integer.
    return (whole - whole.floor()).type_as(input)


def onehot(input: Tensor, dim: int, winners: Tensor) -> Tensor:
    return torch.zeros_like(input).scatter(dim, winners, 1)


def scatter_at(input: Tensor, dim: int, winners: Tensor, hard: bool, inplace: bool) -> Tensor:
    if hard:
        out = onehot(input, dim, winners) + _zeros_with_gradient(input)
    else:
        out = input.scatter(dim, winners, 1)
    return input.copy_(out) if inplace else out


def scatter_onehot(
    input: Tensor,
    dim: int = -1,
    index: Tensor | None = None,
    k: int = 1,
    hard: bool = False,
    inplace: bool = False,
) -> Tensor:
    return scatter_at(input, dim, winners(input, dim, index, k), hard, inplace)


def add_relu(input: Tensor, other: Tensor, inplace: bool = False) -> Tensor:
    return rectify_(input.add_(other)) if inplace else rectify(input + other)


def relu_dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    if inplace:  # Stock's dropout would overwrite the output that relu_ saved.
        return input.copy_(dropout(rectify(input).clone(), p, training, True))
    return dropout(rectify(input), p, training)


def relu_max_pool2d(
    input: Tensor,
    kernel_size: BroadcastingList2[int],
    stride: Optional[BroadcastingList2[int]] = None,  # noqa: UP045  It has no "|".
    padding: BroadcastingList2[int] = 0,
    dilation: BroadcastingList2[int] = 1,
    ceil_mode: bool = False,
) -> Tensor:
    return max_pool2d(rectify(input), kernel_size, stride, padding, dilation, ceil_mode)


def activation_named(input: Tensor, name: str | None, negative_slope: float) -> Tensor:
    """TorchScript cannot look a function up in the table of _kernels/activations.py."""
    if name is None:
        return input
    if name == "relu":
        return rectify(input)
    if name == "relu6":
        return relu6(input)
    if name == "leaky_relu":
        return leaky_relu(input, negative_slope)
    if name == "silu":
        return silu(input)
    if name == "hardswish":
        return hardswish(input)
    if name == "gelu":
        return gelu(input)
    if name == "gelu_tanh":
        return gelu(input, approximate="tanh")
    if name == "mish":
        return mish(input)
    raise ValueError("safe_ops: no norm has the activation " + name)


def batch_norm_act(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str | None = "relu",
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
) -> Tensor:
    out = batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    if residual is not None:
        out = out + residual
    return activation_named(out, activation, negative_slope)


def group_norm_act(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: str | None = "relu",
    negative_slope: float = 0.01,
) -> Tensor:
    out = group_norm(input, num_groups, weight, bias, eps)
    return activation_named(out, activation, negative_slope)
