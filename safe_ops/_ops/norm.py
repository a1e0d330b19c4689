"""Tries the fused batch norm's C++ node, whose kernels are checked on their first use."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._kernels import backends
from .._torch.stock import NORM_ACTIVATIONS
from . import checks, constants, node
from .routing import Route, route

SMOOTH = ("silu", "hardswish")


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
    return node.ops.batch_norm(input, *arguments) if is_served(input) else None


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
