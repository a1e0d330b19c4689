"""A fused norm of a random shape, type and activation, against stock's in float64."""

import random

import torch
import torch.nn.functional as F

from safe_ops._kernels.activations import ACTIVATIONS, NO_ACTIVATION, Activation
from safe_ops._ops.norm import Kind, Statistics, fused_norm

# By the norm of the error, since an element may fall on either side of a kink.
LIMITS = {torch.float32: 2e-3, torch.float16: 6e-3, torch.bfloat16: 3e-2}


def compare(seed, most_channels):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    dtype = pick.choice(list(LIMITS))
    activation = pick.choice(
        [NO_ACTIVATION, *(Activation(name, 0.25, 1.5) for name in ACTIVATIONS)]
    )
    channels = pick.choice([8 * pick.randint(1, most_channels // 8)] * 2 + [pick.randint(2, 70)])
    shape = pick.randint(2, 9), channels, pick.randint(6, 30), pick.randint(6, 30)
    divisors = [g for g in range(1, channels + 1) if channels % g == 0 and channels // g <= 64]
    groups = pick.choice([0, pick.choice(divisors)])
    trains = bool(groups) or pick.random() < 0.7
    layout = pick.choice([torch.channels_last] * 3 + [torch.contiguous_format])

    def like():
        return torch.randn(shape).to(dtype).contiguous(memory_format=layout)

    def per_channel(*first):
        return torch.rand(*first, channels) + 0.5

    leaves = {"x": like() + (3 * per_channel()).to(dtype)[:, None, None]}
    leaves |= {"weight": per_channel(), "bias": per_channel() - 1}
    if not activation.is_smooth() and pick.random() < 0.4:
        leaves["residual"] = like()
    if pick.random() < 0.5:
        leaves["addend"] = 2 * per_channel(*shape[: bool(groups)])
    running, grad = [] if groups else [per_channel(), per_channel()], like()

    def ours(state, x, weight, bias, **more):
        kind = Kind.GROUP if groups else Kind.BATCH
        statistics = Statistics(*state or [None, None], trains, 0.1)
        options = {"groups": groups, "statistics": statistics, "activation": activation}
        return fused_norm(x, kind, weight, bias, 1e-5, **options, **more)

    def stocks(state, x, weight, bias, residual=0, addend=None):
        x = x if addend is None else x + addend[..., None, None]
        if groups:
            return activation.stock(F.group_norm(x, groups, weight, bias) + residual)
        return activation.stock(F.batch_norm(x, *state, weight, bias, trains) + residual)

    def results(op, kind=None):
        given = {
            name: t.to(kind or t.dtype).detach().requires_grad_() for name, t in leaves.items()
        }
        state = [t.to(kind or t.dtype, copy=True) for t in running]
        out = op(state, **given)
        return [out.detach(), *state, *torch.autograd.grad(out, [*given.values()], grad.to(out))]

    wanted = results(stocks, torch.float64)
    for place, (got, exact) in enumerate(zip(results(ours), wanted, strict=True)):
        assert (got - exact).norm() < LIMITS[dtype] * (exact.norm() + 1e-6), (place, shape, groups)
