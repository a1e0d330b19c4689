"""Max pooling that keeps each winner's place within its window, and nothing else."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._kernels import layout, operators, reference
from .._kernels.interface import Window
from .._kernels.operators import operator
from .autograd import anchor_to, anchored
from .constants import plain
from .routing import Route, is_recording, route

_CHANNELS_LAST = [0, 2, 3, 1]


def _is_omitted(stride: Any) -> bool:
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
    if _is_omitted(options[1]):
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


def _unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """Byte i holds places i, i + len(packed), ..., which keeps every step contiguous."""
    rows = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.cat(rows)[:count]


def _order_of(x: Tensor) -> list[int]:
    n, c, h, w = x.stride()
    return _CHANNELS_LAST if 0 < c < w <= h <= n and not x.is_contiguous() else [0, 1, 2, 3]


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
    rows = x.new_empty((8 // bits, _packed_size(out.numel(), bits)), dtype=torch.uint8)
    rows.view(-1)[out.numel() :] = 0
    places = rows.view(-1)[: out.numel()].view(planes.shape)
    operators.kernels_for(x).pool(_planes(x, order), _window(options), relu, planes, places)
    packed = rows[0].clone()
    for row in range(1, len(rows)):
        packed.add_(rows[row], alpha=1 << row * bits)
    return out, packed, operators.new_order(order)


def _places(grad: Tensor, packed: Tensor, options: list[int], relu: bool) -> Tensor:
    bits = _bits(options, relu)
    operators.check_bytes("places", packed, _packed_size(grad.numel(), bits))
    return _unpack(packed, bits, grad.numel()).view(grad.shape)


@operator(
    "(Tensor grad, Tensor packed, int[4] order, int[8] options, int[2] size, bool relu) -> Tensor",
    lambda grad, packed, order, options, size, relu: _new_images(grad, size, order),
)
def max_unpool(
    grad: Tensor, packed: Tensor, order: list[int], options: list[int], size: list[int], relu: bool
) -> Tensor:
    out, planes = _new_images(grad, size, order), _planes(grad, order)
    places = _places(planes, packed, options, relu)
    kernels = operators.kernels_for(grad, packed)
    kernels.unpool(planes, places, _window(options), _planes(out, order))
    return out


class SafeMaxPool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, options: list[int], size: list[int], relu: bool, anchor: list[Any]
    ) -> Tensor:
        out, packed, order = max_pool(input, options, size, relu)
        ctx.save_for_backward(packed, order)
        ctx.plan, ctx.anchor = (options, input.shape[2:], relu), anchor[0]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        packed, saved_order = ctx.saved_tensors
        order = operators.read_order(saved_order, 4)
        options, size, relu = ctx.plan
        if route(grad) is Route.EAGER and not is_recording(grad):
            result = max_unpool(grad, packed, order, options, size, relu)
        else:
            planes = _planes(grad, order)
            places = _places(planes, packed, options, relu)
            sums = reference.unpooled(planes, places, _window(options), *size)
            is_last = order == _CHANNELS_LAST
            result = sums.permute(0, 3, 1, 2) if is_last else sums.view(*grad.shape[:2], *size)
        return anchored(result, ctx.anchor), None, None, None, None


def try_max_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
    *,
    relu: bool = False,
) -> Tensor | None:
    """The pooled input, or None where the stock op should run."""
    # A compiler plans memory itself, and stock's max pooling does not save its output.
    if route(input) is not Route.EAGER or not is_recording(input):
        return None
    if input.dim() not in (3, 4) or not input.numel() or not isinstance(ceil_mode, bool):
        return None
    plan = _plan(input, (kernel_size, stride, padding, dilation), ceil_mode)
    if plan is None:
        return None
    if input.dim() == 4:
        return SafeMaxPool.apply(input, *plan, relu, [anchor_to(input)])
    return SafeMaxPool.apply(input[None], *plan, relu, [anchor_to(input)])[0]


def try_max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
) -> Tensor | None:
    if route(input) is not Route.EAGER or input.dim() not in (2, 3):
        return None
    options = []
    for value, across in (
        (kernel_size, 1),
        (kernel_size if _is_omitted(stride) else stride, 1),
        (padding, 0),
        (dilation, 1),
    ):
        options.append([across, *value] if isinstance(value, list | tuple) else [across, value])
    if any(len(pair) != 2 for pair in options):
        return None
    kernel_size, stride, padding, dilation = options
    out = try_max_pool2d(input.unsqueeze(-2), kernel_size, stride, padding, dilation, ceil_mode)
    return None if out is None else out.squeeze(-2)
