"""The norms that ``fuse()`` covers, and what each one's forward is in our kernels.

Each function here gives the layer's result, or None where its stock forward should run.
"""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels import layout
from .._kernels.activations import Activation
from .._ops import norm


def _batch(layer: Any, input: Tensor, activation: Activation) -> Tensor:
    statistics = norm.advance(layer)
    weight, bias = layer.weight, layer.bias
    return norm.batch_norm(input, statistics, weight, bias, layer.eps, activation, is_marked=True)


def _group(layer: Any, input: Tensor, activation: Activation) -> Tensor | None:
    if vars(layer).get("_fast_norm"):  # With that option, timm casts in a way of its own.
        return None
    return norm.try_group_norm(
        input, layer.num_groups, layer.weight, layer.bias, layer.eps, activation, is_marked=True
    )


def _instance(layer: Any, input: Tensor, activation: Activation) -> Tensor | None:
    channels = layer.num_features
    if layer.track_running_stats or layer.running_mean is not None or input.size(1) != channels:
        return None
    options: Any = {"groups": channels, "activation": activation, "is_marked": True}
    return norm.fused_norm(
        input, norm.Kind.INSTANCE, layer.weight, layer.bias, layer.eps, **options
    )


def _frozen(layer: Any, input: Tensor, activation: Activation) -> Tensor | None:
    # Its forward is a product and a sum, which promote the input and keep the order of its strides.
    is_dense = input.is_contiguous() or input.is_contiguous(memory_format=torch.channels_last)
    weight = layer.weight
    is_widened = weight.itemsize == 2 and weight.is_cuda and torch.is_autocast_enabled("cuda")
    if is_widened or not (is_dense and layout.is_settled(input)):  # CUDA's autocast widens rsqrt.
        return None
    if input.dtype != weight.dtype:
        input = input.to(torch.promote_types(input.dtype, weight.dtype))
    statistics = norm.Statistics(layer.running_mean, layer.running_var, training=False)
    options: Any = {"statistics": statistics, "activation": activation, "is_marked": True}
    return norm.fused_norm(input, norm.Kind.FROZEN, weight, layer.bias, layer.eps, **options)


class Kind(NamedTuple):
    home: str
    run: Callable[[Any, Tensor, Activation], Tensor | None]
    calls: tuple[str, ...]  # What its stock forward looks up in torch.nn.functional.
    dims: Container[int]
    has_activation: bool = False  # Whether its forward ends with its children drop and act.


_BATCH = "torch.nn.modules.batchnorm", _batch, ("batch_norm",)
_INSTANCE = "torch.nn.modules.instancenorm", _instance, ("instance_norm",)
_ANY = range(2, 65)
# By the name of the class. Pickles hold these keys.
KINDS = {
    "BatchNorm1d": Kind(*_BATCH, (2, 3)),
    "BatchNorm2d": Kind(*_BATCH, (4,)),
    "BatchNorm3d": Kind(*_BATCH, (5,)),
    "BatchNormAct2d": Kind("timm.layers.norm_act", _batch, ("batch_norm",), (4,), True),
    "GroupNorm": Kind("torch.nn.modules.normalization", _group, ("group_norm",), _ANY),
    "GroupNormAct": Kind("timm.layers.norm_act", _group, ("group_norm",), _ANY, True),
    "InstanceNorm1d": Kind(*_INSTANCE, (3,)),
    "InstanceNorm2d": Kind(*_INSTANCE, (4,)),
    "InstanceNorm3d": Kind(*_INSTANCE, (5,)),
    "FrozenBatchNorm2d": Kind("torchvision.ops.misc", _frozen, (), (4,)),
}
