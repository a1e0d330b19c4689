"""Hands max pooling to csrc/ops/pooling.cpp. With no extension it is stock's."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import checks, node
from .constants import plain
from .routing import Route, route_call


def _listed(value: Any) -> list[Any]:
    return [plain(each) for each in (value if isinstance(value, list | tuple) else [value])]


def _window(kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> list[list[Any]]:
    is_omitted = stride is None or not _listed(stride)
    return list(
        map(_listed, (kernel_size, kernel_size if is_omitted else stride, padding, dilation))
    )


def _is_one_cpu_plane(input: Any) -> bool:
    """Stock pools that on one thread. We might use several, which hangs in a forked child."""
    return checks.can_inspect(input) and input.is_cpu and input.shape[:-2].numel() == 1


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
    if is_dynamo_compiling():  # It plans memory itself, and stock does not save the output.
        return None
    if not relu and _is_one_cpu_plane(input):
        return None
    out = node.ops.max_pool(input, kernel_size, stride, padding, dilation, ceil_mode, relu)
    if out is not None or route_call("max_pool2d", input) is not Route.EAGER:
        return out
    # On first use that has chosen the backend. The options may also have been spelt otherwise.
    window = _window(kernel_size, stride, padding, dilation)
    pairs = (option * 2 if len(option) == 1 else option for option in window)
    return node.ops.max_pool(input, *pairs, ceil_mode, relu)


def try_max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
) -> Tensor | None:
    window = _window(kernel_size, stride, padding, dilation)
    if route_call("max_pool1d", input) is not Route.EAGER or input.dim() not in (2, 3):
        return None
    if any(len(option) != 1 for option in window):
        return None
    kernel_size, stride, padding, dilation = (
        [across, *option] for across, option in zip((1, 1, 0, 1), window, strict=True)
    )
    out = try_max_pool2d(input.unsqueeze(-2), kernel_size, stride, padding, dilation, ceil_mode)
    return None if out is None else out.squeeze(-2)
