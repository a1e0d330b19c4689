"""The one way to call a fused norm. Its kernels are checked on their first use."""

import enum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _torch as internals
from .._autograd.owners import is_foreign
from .._kernels import backends, layout
from .._kernels.activations import NAMES, NO_ACTIVATION, Activation
from .._torch import stock
from . import checks, constants, node
from .attempts import try_activation
from .routing import Route, route

_NARROW = torch.float16, torch.bfloat16


class Kind(enum.Enum):
    """The op of stock's that a fused norm stands for, as in csrc/ops/node.h."""

    BATCH = 0
    FROZEN = 1  # A product and a sum. With no statistics, the mean is 0 and the variance 1.
    GROUP = 2
    INSTANCE = 3


class Statistics(NamedTuple):
    """Where a norm's mean and variance come from, in the terms of ``F.batch_norm``."""

    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    training: bool = True
    momentum: float = 0.0


OF_INPUT = Statistics()


def check_activation(op: str, activation: Any, negative_slope: Any) -> None:
    if activation not in NAMES:
        names = ", ".join(map(repr, NAMES))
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


def fused_norm(
    input: Tensor,
    kind: Kind,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *,
    groups: int = 0,
    statistics: Statistics = OF_INPUT,
    residual: Tensor | None = None,
    addend: Tensor | None = None,
    activation: Activation = NO_ACTIVATION,
    is_marked: bool = False,
    keeps_layout: bool = False,
) -> Tensor | None:
    """``activation(norm(input + addend) + residual)``, or None with nothing written.

    Args:
        groups: for a group or an instance norm.
        addend: of shape [C], or for a group or an instance norm [N, C] too.
        keeps_layout: whether an instance norm is to stay channels-last, as stock's does not.
        is_marked: whether a ReLU or a relative that later receives the result is to save a mask.
    """
    if not is_served(input):
        return None
    mean, var, training, momentum = statistics
    # Hooks that are not ours may compress what is saved, and they switch its check off.
    saves_exactly = not is_foreign(internals.active_unpack_hook())
    tensors = input, weight, bias, residual, mean, var, addend, kind.value, groups
    options = training, is_marked, saves_exactly, keeps_layout
    formula, a, b, inplace = activation
    out = node.ops.fused_norm(*tensors, formula, a, b, momentum, eps, inplace, *options)
    if out is None and activation.is_smooth():  # Its slope could not be found again in backward.
        out = node.ops.fused_norm(*tensors, "copy", 0, 0, momentum, eps, False, *options)
        return None if out is None else activation.stock(out)
    return out


def activated(out: Tensor, activation: Activation) -> Tensor:
    """For the new result of stock's norm."""
    if activation.formula == "copy" or activation.is_smooth():
        return activation.stock(out)
    inplace = route(out) is Route.EAGER and layout.is_settled(out)
    masked = try_activation(activation.formula, out, inplace, *activation.arguments().values())
    return activation.stock(out) if masked is None else masked


def batch_norm(
    input: Tensor,
    statistics: Statistics,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: Activation,
    residual: Tensor | None = None,
    is_marked: bool = False,
) -> Tensor:
    """In our kernels if they take it, and else in stock's."""
    options: Any = {"residual": residual, "activation": activation, "is_marked": is_marked}
    out = fused_norm(input, Kind.BATCH, weight, bias, eps, statistics=statistics, **options)
    if out is not None:
        return out
    if residual is not None:
        check_residual("batch_norm_act", input, residual)
    mean, var, training, momentum = statistics
    out = stock.batch_norm(input, mean, var, weight, bias, training, momentum, eps)
    return activated(out if residual is None else out + residual, activation)


def as_cuda_reads(input: Tensor, *parameters: Any) -> list[Any]:
    """The tensors that stock's group norm works on, on a GPU, where autocast widens them."""
    tensors = [input if backends.groups_keep_layout(input.device) else input.contiguous()]
    tensors += parameters
    if not torch.is_autocast_enabled("cuda"):
        return tensors
    return [t.float() if getattr(t, "dtype", None) in _NARROW else t for t in tensors]


def try_group_norm(
    input: Tensor,
    groups: int,
    weight: Any,
    bias: Any,
    eps: float,
    activation: Activation,
    is_marked: bool = False,
) -> Tensor | None:
    if is_served(input) and input.is_cuda:
        input, weight, bias = as_cuda_reads(input, weight, bias)
        if any(getattr(t, "dtype", input.dtype) != input.dtype for t in (weight, bias)):
            return None  # Stock takes no mixture there.
    options: Any = {"groups": groups, "activation": activation, "is_marked": is_marked}
    return fused_norm(input, Kind.GROUP, weight, bias, eps, **options)


def advance(layer: Any) -> Statistics:
    """Count a batch as a stock norm's forward does, before the op: a checkpoint may stop there."""
    training, momentum = bool(layer.training), layer.momentum
    tracks = training and layer.track_running_stats
    count = layer.num_batches_tracked if tracks else None
    if count is not None:
        count.add_(1)
    if momentum is None:
        momentum = 0.0 if count is None else 1.0 / float(count)
    mean, var = (layer.running_mean, layer.running_var) if tracks or not training else (None, None)
    return Statistics(mean, var, training or (mean is None and var is None), momentum)
