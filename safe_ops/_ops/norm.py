"""Tries the fused norms' C++ node, whose kernels are checked on their first use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._kernels import backends
from .._torch.stock import NORM_ACTIVATIONS
from . import checks, constants, node
from .routing import Route, route


def check_activation(op: str, activation: Any, negative_slope: Any) -> None:
    if activation not in NORM_ACTIVATIONS:
        names = ", ".join(map(repr, NORM_ACTIVATIONS))
        raise ValueError(f"{op}: activation must be one of {names}, not {activation!r}")
    if not isinstance(constants.plain(negative_slope), (int, float)):
        kind = type(negative_slope).__name__
        raise TypeError(f"{op}: negative_slope must be a number, not {kind}")


def check_residual(op: str, input: Any, residual: Any) -> None:
    """Stock's sum would raise these once the running statistics had been updated."""
    checks.check_tensor(op, "residual", residual)
    if checks.can_inspect(input, residual):
        if not (residual.dim() == 0 and residual.is_cpu):
            checks.check_device(op, "residual", residual, input)
        checks.broadcast_shape(op, "residual", input, residual, inplace=False)


def is_served(input: Any) -> bool:
    """Whether this is an eager call on a tensor that the fused kernels take."""
    if is_dynamo_compiling():
        return False
    if node.ops.serves_norm(input):
        return True
    if route(input) is not Route.EAGER or not backends.has_norms(input.device):
        return False
    return node.ops.serves_norm(input) is not None


def try_batch_norm(input: Tensor, *arguments: Any) -> Tensor | None:
    """It takes the arguments of ``batch_norm_act`` by position, and gives None if it declines.

    Two more follow: whether the activation that it stands for works in place, and the extension's
    ``NormLayer`` or None.
    """
    return node.ops.fused_norm(input, *arguments, None) if is_served(input) else None


def as_cuda_reads(input: Tensor, *parameters: Any) -> list[Any]:
    """The tensors that stock's group norm works on, on a GPU, where autocast widens them."""
    tensors = [
        input if backends.groups_keep_layout(input.device) else input.contiguous(),
        *parameters,
    ]
    if not torch.is_autocast_enabled("cuda"):
        return tensors
    is_narrow = [isinstance(t, Tensor) and t.dtype in (torch.half, torch.bfloat16) for t in tensors]
    return [t.float() if widens else t for t, widens in zip(tensors, is_narrow, strict=True)]


def run_group_norm(
    input: Tensor, groups: Any, weight: Any, bias: Any, eps: Any, *ending: Any
) -> Tensor | None:
    """For an input that is served. The arguments end with those of ``try_batch_norm`` after eps."""
    if input.is_cuda:
        input, weight, bias = as_cuda_reads(input, weight, bias)
        if any(getattr(t, "dtype", input.dtype) != input.dtype for t in (weight, bias)):
            return None  # Stock takes no mixture there.
    if groups is None:  # To the extension, that means a batch norm.
        return None
    return node.ops.fused_norm(input, None, None, weight, bias, True, 0.0, eps, *ending, groups)


def as_layer(layer: Any, batch_norm: Callable[..., Tensor | None]) -> Tensor | None:
    """Do what a stock norm's forward does, with this in the place of ``F.batch_norm``.

    It is given the arguments after the input. A call that fails, or gives None, is not counted.
    """
    training, momentum = bool(layer.training), layer.momentum
    tracks = training and layer.track_running_stats
    count = layer.num_batches_tracked if tracks else None
    if momentum is None:
        momentum = 0.0 if count is None else 1.0 / (float(count) + 1)
    mean, var = (layer.running_mean, layer.running_var) if tracks or not training else (None, None)
    training = training or (mean is None and var is None)
    out = batch_norm(mean, var, layer.weight, layer.bias, training, momentum, layer.eps)
    if count is not None and out is not None:
        count.add_(1)
    return out
