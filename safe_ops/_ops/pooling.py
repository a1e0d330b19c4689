"""Max pooling that keeps each winner's place within its window, and nothing else.

csrc/ops/pooling.cpp is its C++ twin.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from .. import _torch as internals
from .._autograd import readers
from .._autograd.functions import OwnFunction
from .._kernels import layout, operators, reference
from .._kernels.interface import Kernels, Window
from .._kernels.operators import operator
from .autograd import Anchors, anchored, anchors_of
from .constants import plain
from .routing import Route, is_recording, route

_CHANNELS_LAST = [0, 2, 3, 1]


def is_omitted(stride: Any) -> bool:
    return stride is None or (isinstance(stride, list | tuple) and not stride)


def _pair(value: Any) -> list[int] | None:
    values = [plain(v) for v in (value if isinstance(value, list | tuple) else [value])]
    if len(values) not in (1, 2) or any(type(v) is not int for v in values):
        return None
    return values * (2 // len(values))


def _window(options: list[int]) -> Window:
    return [options[i : i + 2] for i in range(0, 8, 2)]


def _plan(
    input: Tensor, options: Sequence[Any], ceil_mode: bool
) -> tuple[list[int], list[int]] | None:
    """The window and the output's size, or None where stock must serve or complain."""
    kernel, stride, padding, dilation = map(_pair, options)
    if is_omitted(options[1]):
        stride = kernel
    if not (kernel and stride and padding and dilation) or kernel[0] * kernel[1] > 255:
        return None
    sizes = []
    for size, k, s, p, d in zip(input.shape[-2:], kernel, stride, padding, dilation, strict=True):
        # A window that a dilation stretches past the whole input may hold no element.
        if min(k, s, d) < 1 or max(s, d) >= 1 << 16 or not 0 <= p <= k // 2 or d > size:
            return None
        span = size + 2 * p - d * (k - 1) - 1
        count = (span + (s - 1 if ceil_mode else 0)) // s + 1
        if ceil_mode and (count - 1) * s >= size + p:
            count -= 1
        if count < 1:
            return None
        sizes.append(count)
    return [*kernel, *stride, *padding, *dilation], sizes


def _bits(options: Sequence[int], relu: bool) -> int:
    """The width of a place: 1, 2, 4 or 8 bits. ReLU needs one more state, for "blocked"."""
    states = options[0] * options[1] + relu
    return next(bits for bits in (1, 2, 4, 8) if states <= 1 << bits)


def _packed_size(count: int, bits: int) -> int:
    return (count * bits + 7) // 8


def _order_of(x: Tensor) -> list[int]:
    """As stock's suggest_memory_format() decides, which dimensions of size 1 make subtle."""
    least = x.stride(1)
    if not least or not x.numel():
        return [0, 1, 2, 3]
    for dim in (1, 3, 2, 0):
        if x.stride(dim) < least or (dim == 0 and least == x.stride(1)):
            return [0, 1, 2, 3]
        least = x.stride(dim) * x.size(dim)
    return _CHANNELS_LAST


def _planes(images: Tensor, order: list[int]) -> Tensor:
    """[planes, height, width, channels], as the kernels see images."""
    if order == _CHANNELS_LAST:
        return images.permute(order).contiguous()
    return images.contiguous().view(-1, *images.shape[2:], 1)


def _new_images(like: Tensor, size: Sequence[int], order: list[int]) -> Tensor:
    shape = [*like.shape[:2], *size]
    return like.new_empty_strided(shape, layout.dense_strides(shape, order))


def _fake_max_pool(
    x: Tensor, options: list[int], size: list[int], relu: bool
) -> tuple[Tensor, ...]:
    out = _new_images(x, size, _order_of(x))
    packed = x.new_empty(_packed_size(out.numel(), _bits(options, relu)), dtype=torch.uint8)
    return out, packed, operators.fake_order(x)


@operator(
    "(Tensor x, int[8] options, int[2] size, bool relu) -> (Tensor, Tensor, Tensor)", _fake_max_pool
)
def max_pool(x: Tensor, options: list[int], size: list[int], relu: bool) -> tuple[Tensor, ...]:
    """The pooled images, the packed places, and the order of those."""
    order, bits = _order_of(x), _bits(options, relu)
    out = _new_images(x, size, order)
    planes = _planes(out, order)
    kernels, count = operators.kernels_for(x), out.numel()
    places = packed = x.new_empty(count, dtype=torch.uint8)
    kernels.pool(_planes(x, order), _window(options), relu, planes, places.view(planes.shape))
    if bits < 8:
        packed = places.new_empty(_packed_size(count, bits))
        kernels.fold(places, bits, packed, False)
    return out, packed, operators.new_order(order)


def _places(
    kernels: Kernels, grad: Tensor, packed: Tensor, options: list[int], relu: bool
) -> Tensor:
    bits = _bits(options, relu)
    operators.check_bytes("places", packed, _packed_size(grad.numel(), bits))
    if bits == 8:
        return packed.contiguous().view(grad.shape)
    places = packed.new_empty(grad.numel())
    kernels.fold(places, bits, packed.contiguous(), True)
    return places.view(grad.shape)


@operator(
    "(Tensor grad, Tensor packed, int[4] order, int[8] options, int[2] size, bool relu) -> Tensor",
    lambda grad, packed, order, options, size, relu: _new_images(grad, size, order),
)
def max_unpool(
    grad: Tensor, packed: Tensor, order: list[int], options: list[int], size: list[int], relu: bool
) -> Tensor:
    out, planes = _new_images(grad, size, order), _planes(grad, order)
    kernels = operators.kernels_for(grad, packed)
    places = _places(kernels, planes, packed, options, relu)
    kernels.unpool(planes, places, _window(options), _planes(out, order))
    return out


class SafeMaxPool(OwnFunction):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, options: list[int], size: list[int], relu: bool, anchors: Anchors
    ) -> Tensor:
        out, packed, order = max_pool(input, options, size, relu)
        ctx.save_for_backward(packed, order)
        ctx.plan = options, input.shape[2:], relu, anchors
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return unpool(grad, *ctx.saved_tensors, *ctx.plan), None, None, None, None


def unpool(
    grad: Tensor,
    packed: Tensor,
    saved_order: Tensor,
    options: list[int],
    size: Sequence[int],
    relu: bool,
    anchors: Anchors,
) -> Tensor:
    order = operators.read_order(saved_order, 4)
    if route(grad) is Route.EAGER and not is_recording(grad):
        return anchored(max_unpool(grad, packed, order, options, size, relu), anchors)
    planes = _planes(grad, order)
    with internals.outside_transforms():
        places = _places(cast(Kernels, reference), planes, packed, options, relu)
    sums = reference.unpooled(planes, places, _window(options), *size)
    is_last = order == _CHANNELS_LAST
    result = sums.permute(0, 3, 1, 2) if is_last else sums.view(*grad.shape[:2], *size)
    return anchored(result, anchors)


def run(input: Tensor, options: Sequence[Any], ceil_mode: Any, relu: bool) -> Tensor | None:
    """The pooled input, or None where the stock op should run."""
    if route(input) is not Route.EAGER or not is_recording(input):
        return None
    if input.dim() not in (3, 4) or not input.numel() or not isinstance(ceil_mode, bool):
        return None
    plan = _plan(input, options, ceil_mode)
    if plan is None or (relu and not layout.is_settled(input)):
        return None
    images = input if input.dim() == 4 else input.flatten().view(1, *input.shape)
    out = SafeMaxPool.apply(images, *plan, relu, anchors_of(input))
    if not relu:
        readers.watch(out, input, is_input=True)
    return out if input.dim() == 4 else out[0]
