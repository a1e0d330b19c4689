"""The fused batch norm's backward in stock's ops, which can be differentiated and batched."""

import torch
from torch import Tensor

from .. import _torch as internals
from .autograd import anchored, anchors_of


def _gated(grad: Tensor, z: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        sigmoid = z.sigmoid()
        return grad * sigmoid * (1 + z * (1 - sigmoid))
    return torch.where(z <= -3, 0, torch.where(z < 3, grad * (z / 3 + 0.5), grad))


@internals.never_compiled
def norm_gradients(
    grad: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    statistics: Tensor,
    passes: Tensor | None,
    edges: list[Tensor | None],
    activation: str,
    slope: float,
    trains: bool,
    eps: float,
) -> list[Tensor | None]:
    """The gradients of the input, the weight, the bias and the residual.

    Args:
        x: None where the norm is frozen and the activation is piecewise linear.
        statistics: the rows that csrc/kernels/norm.h lists.
        passes: nonzero where a piecewise linear activation has the slope 1.
        edges: tensors with the histories of those four, and no meaningful values.
    """
    dims, shape = [0, *range(2, grad.dim())], [-1] + [1] * (grad.dim() - 2)
    center, scale, offset, invstd, remainder = statistics.reshape(5, *shape)
    gain = 1 if weight is None else weight.to(statistics.dtype).view(shape)
    normal = None
    if x is not None:
        centered = x.to(statistics.dtype) - center
        if trains:
            centered = centered - centered.mean(dims, keepdim=True)
            invstd = (centered.square().mean(dims, keepdim=True) + eps).rsqrt()
        normal = centered * invstd

    gated = grad.to(statistics.dtype)
    if passes is not None:
        gated = torch.where(passes != 0, gated, gated * slope if activation == "leaky_relu" else 0)
        gated = anchored(gated, anchors_of(*edges))
    elif normal is not None and activation != "none":
        bias = offset + remainder * scale
        if (history := edges[2]) is not None:  # The bias itself was not saved.
            history.data.zero_()
            bias = bias + history.view(shape)
        gated = _gated(gated, normal * gain + bias, activation)

    for_bias, for_weight = gated.sum(dims), None if normal is None else (gated * normal).sum(dims)
    for_input = gated
    if trains and normal is not None and for_weight is not None:
        count = grad.numel() // grad.size(1)
        for_input = gated - (for_bias.view(shape) + normal * for_weight.view(shape)) / count
    return [
        (for_input * (invstd * gain)).to(grad.dtype),
        for_weight,
        for_bias,
        gated.to(grad.dtype),
    ]
