"""The norms that ``fuse()`` covers, and what each one's forward is in our kernels.

Each function here gives the layer's result, or None where its stock forward should run.
"""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops import node, norm
from .._torch.stock import SMOOTH_ACTIVATIONS

# The arguments that say what follows the norm. The first is the activation's name, or None.
Ending = tuple[Any, ...]


def _batch(layer: Any, input: Tensor, ending: Ending) -> Tensor | None:
    return norm.as_layer(layer, lambda *state: node.ops.fused_norm(input, *state, *ending, None))


def _group(layer: Any, input: Tensor, ending: Ending) -> Tensor | None:
    if vars(layer).get("_fast_norm"):  # With that option, timm casts in a way of its own.
        return None
    return norm.run_group_norm(
        input, layer.num_groups, layer.weight, layer.bias, layer.eps, *ending
    )


def _contiguous(t: Tensor) -> Tensor:
    """A CPU transposes a row at a time, within its cache, in half the time of one copy."""
    if t.is_cpu and t.dim() > 3 and t.stride(1) == 1 and min(t.shape[1:]) > 1:
        t = t.movedim(1, -2).contiguous().movedim(-2, 1)
    return t.contiguous()


def _instance(layer: Any, input: Tensor, ending: Ending) -> Tensor | None:
    channels = layer.num_features
    if layer.track_running_stats or layer.running_mean is not None or input.size(1) != channels:
        return None
    # Stock saves a contiguous copy of any other input, and its result is contiguous too.
    state = None, None, layer.weight, layer.bias, True, 0.0, layer.eps
    if ending[0] is None or input.is_contiguous():
        return node.ops.fused_norm(_contiguous(input), *state, *ending, channels)
    # With the activation at hand, the layout can change last. Backward then has no need to.
    out = node.ops.fused_norm(input.clone(), *state, *ending, channels)
    return None if out is None else _contiguous(out)


def _frozen(layer: Any, input: Tensor, ending: Ending) -> Tensor | None:
    # Its forward is a product and a sum, which promote the input and keep the order of its strides.
    if not (input.is_contiguous() or input.is_contiguous(memory_format=torch.channels_last)):
        return None
    if ending[0] in SMOOTH_ACTIVATIONS:  # The pair would save the input, which stock does not.
        return None
    weight = layer.weight
    if input.dtype != weight.dtype:
        input = input.to(torch.promote_types(input.dtype, weight.dtype))
    state = layer.running_mean, layer.running_var, weight, layer.bias, False, 0.0, layer.eps
    return node.ops.fused_norm(input, *state, *ending, None)


class Kind(NamedTuple):
    home: str
    run: Callable[[Any, Tensor, Ending], Tensor | None]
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
