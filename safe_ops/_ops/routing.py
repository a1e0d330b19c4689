"""The one place that decides how a call runs.

The C++ node is tried first, and takes only calls that this would send to ``EAGER``.
"""

import enum
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _private

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Route(enum.Enum):
    STOCK = "the stock op, whose output must not be overwritten"
    COMPILED = "the Python Function, as Dynamo traces it"
    EAGER = "the Python Function"


def is_capturing_graph(*tensors: Any) -> bool:
    """Whether ops are being recorded into a graph that must hold stock ops only."""
    if _private.is_exporting() or torch.jit.is_tracing():
        return True
    if torch.compiler.is_dynamo_compiling():
        return False
    return _private.in_tracing_mode() or any(isinstance(t, torch.fx.Proxy) for t in tensors)


def route(input: Any, *others: Any) -> Route:
    """How to run an op on these tensors. Backward asks again, about its gradient."""
    compiling = torch.compiler.is_dynamo_compiling()
    for tensor in (input, *others):
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            return Route.STOCK
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            return Route.STOCK
        if not compiling and (_private.is_wrapper(tensor) or tensor.is_neg()):
            return Route.STOCK
        if _private.in_dual_level() and (
            compiling or forward_ad.unpack_dual(tensor).tangent is not None
        ):
            return Route.STOCK
    if input.dtype not in _FLOATS or _private.is_transforming() or is_capturing_graph():
        return Route.STOCK
    return Route.COMPILED if compiling else Route.EAGER


def is_recording(*tensors: Tensor | None) -> bool:
    """Whether an op on these tensors has a gradient to record."""
    if not torch.is_grad_enabled():
        return False
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)
