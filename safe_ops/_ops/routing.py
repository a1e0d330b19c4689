"""The one place that decides how a call runs.

The C++ node is a shortcut and decides nothing: it takes only calls that this would send to
``EAGER`` or ``UNRECORDED``, and gives the same result.

These get stock's op:

- ``torch.func`` and forward-mode AD. Our C++ node cannot run under them, and a Python ``jvp`` would
  break ``fullgraph=True``.
- Export, ONNX, fx and TorchScript, whose graphs should load without this package.
- Under both the patch and the compiler, functional calls, since the compiler's disk cache would
  carry the patch into programs that never asked for it. So do pooling, padding and frozen layers,
  whose memory the compiler plans itself.
- Subclasses, which have their own dispatch, and integer, complex, sparse, nested, quantized,
  MKLDNN, meta and lazily negated tensors, which our kernels do not take.
- A constant that is a tensor, is NaN, or is too large for the type, since stock decides what that
  means. ``masked_fill`` does take NaN.
- Dropout with a ``p`` of 0 or 1, or on a device where we cannot draw stock's numbers.
- Max pooling with no extension, in 3d, of a single plane on the CPU, with ``return_indices``, over
  more than 255 places, or with a dilation larger than the input.
- Under the patch, an op in place on overlapping memory.
"""

import enum
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _torch as internals
from .._autograd import reader_hooks
from .._kernels import backends, layout
from . import checks, constants

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Route(enum.Enum):
    STOCK = "the stock op, whose output must not be overwritten"
    UNRECORDED = "the stock op, since there is no gradient to record, after our in-place checks"
    COMPILED = "the stock op, as compiled.py has Dynamo trace it"
    EAGER = "the Python Function"


def is_capturing_graph(*tensors: Any) -> bool:
    """Whether ops are being recorded into a graph that must hold stock ops only."""
    if internals.is_exporting() or internals.is_jit_tracing():
        return True
    if torch.compiler.is_dynamo_compiling():
        return False
    return internals.in_tracing_mode() or any(isinstance(t, torch.fx.Proxy) for t in tensors)


def route(input: Any, *others: Any) -> Route:
    """How to run an op on these tensors. Backward asks again, about its gradient."""
    compiling = torch.compiler.is_dynamo_compiling()
    for tensor in (input, *others):
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            return Route.STOCK
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            return Route.STOCK
        if not compiling and (internals.is_wrapper(tensor) or tensor.is_neg()):
            return Route.STOCK
        if internals.in_dual_level() and (
            compiling or forward_ad.unpack_dual(tensor).tangent is not None
        ):
            return Route.STOCK
    if input.dtype not in _FLOATS or internals.is_transforming() or is_capturing_graph():
        return Route.STOCK
    return Route.COMPILED if compiling else Route.EAGER


def route_call(op: str, input: Any, **operands: Any) -> Route:
    """How to run a public function. Any error comes now, before anything is written."""
    for name, value in {"input": input, **operands}.items():
        checks.check_tensor(op, name, value)
    way = route(input, *operands.values())
    if way is Route.EAGER:
        backends.backend_for(input.device)
        reader_hooks.install()
    return way


def route_activation(op: str, input: Any, *numbers: Any) -> Route:
    """The same for an op that stock also has, and runs faster if no mask is needed."""
    way = route_call(op, input)
    if way is Route.STOCK or not constants.are_plain(input.dtype, *numbers):
        return Route.STOCK
    if is_recording(input):
        return way
    return Route.UNRECORDED if way is Route.EAGER else Route.STOCK


def takes_from_stock(input: Tensor, inplace: bool, *numbers: Any) -> bool:
    """Whether a patched op is ours to run. Overlapping memory keeps stock's own rules."""
    eager = is_recording(input) and route_activation("patch", input, *numbers) is Route.EAGER
    return eager and not (inplace and layout.may_overlap(input))


def is_recording(*tensors: Tensor | None) -> bool:
    """Whether an op on these tensors has a gradient to record."""
    if not torch.is_grad_enabled():
        return False
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)
