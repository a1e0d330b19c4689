"""The fused norms' kernels on buffers, and their comparison with stock's ops.

Only the native backends have this family. csrc/kernels/norm.h says what each tensor is.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch.stock import NORM_ACTIVATIONS, activation_named
from .check import gradients_of, run_apart

_TENSORS = "x statistics other weight bias mean var out gated grad_weight grad_bias mask"
_BATCH, _RUNNING, _SAVED = range(3)
_SLOPE, _MOMENTUM, _EPS = 0.25, 0.125, 1e-3
# Shapes, each with its samples and its group.
_SPLIT = [((13, 1, 2051), 1, 1), ((1100, 24, 1), 1, 1), ((3, 6, 50), 3, 3), ((1600, 24, 1), 2, 4)]


class Case(NamedTuple):
    shape: tuple[int, int, int]  # The first size counts the rows of all samples.
    dtype: torch.dtype
    activation: str | None
    trains: bool = True
    has_residual: bool = False
    has_narrow_parameters: bool = False
    samples: int = 1
    group: int = 1

    def is_batch_norm(self) -> bool:
        return self.samples == self.group == 1


def _sample(shape: tuple[int, ...], step: int, dtype: torch.dtype, device: Any) -> Tensor:
    steps = torch.arange(torch.Size(shape).numel(), device="cpu").view(shape)
    return ((steps * step % 1009 - 504.3) / 250).to(device, dtype)


def _inputs(case: Case, device: Any) -> dict[str, Tensor]:
    wide = torch.promote_types(case.dtype, torch.float32)
    x, residual, grad = (_sample(case.shape, n, case.dtype, device) for n in (379, 211, 587))
    weight, bias, mean, var = (
        _sample(case.shape[1:2], n, case.dtype if case.has_narrow_parameters else wide, device)
        for n in (173, 431, 97, 613)
    )
    values = x, residual, grad, 2 * weight, bias, mean, var.abs() + 0.5
    return dict(
        zip(["x", "residual", "grad", "weight", "bias", "mean", "var"], values, strict=True)
    )


def _ours(kernels: Any, case: Case, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    x, residual, grad, weight, bias, mean, var = inputs.values()
    wide = torch.promote_types(case.dtype, torch.float32)
    statistics = x.new_zeros((case.samples, 5, x.size(1)), dtype=wide)
    shared: dict[str, Any] = {"x": x, "statistics": statistics}

    def run(source: int, is_backward: bool, **tensors: Tensor | None) -> None:
        given = [{**shared, **tensors}.get(name) for name in _TENSORS.split()]
        options = _SLOPE, source, _MOMENTUM, _EPS, case.samples, case.group
        kernels.norm(case.activation or "none", *options, is_backward, given)

    out, again, grad_x, gated = (torch.ones_like(x) for _ in range(4))
    grad_weight, grad_bias = torch.ones_like(weight), torch.ones_like(bias)
    source, other, mask = _BATCH if case.trains else _RUNNING, None, None
    if case.has_residual:
        other, mask = residual, x.new_zeros(x.numel(), dtype=torch.uint8)
    running = {"mean": mean, "var": var} if case.is_batch_norm() else {}
    run(source, False, other=other, weight=weight, bias=bias, out=out, mask=mask, **running)
    run(_SAVED, False, other=other, out=again)
    results = {"grad_weight": grad_weight, "grad_bias": grad_bias}
    results |= {"gated": gated} if case.has_residual else {}
    run(source, True, other=grad, out=grad_x, mask=mask, **results)
    return {"out": out, "again": again, "grad_x": grad_x, **running, **results}


def _by_sample(t: Tensor, case: Case) -> Tensor:
    return t.unflatten(0, (case.samples, -1)).transpose(1, 2).contiguous()


def _stocks(case: Case, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    x, residual, grad, weight, bias, mean, var = (
        t.to("cpu", torch.float64, copy=True) for t in inputs.values()
    )
    if case.is_batch_norm():
        x, weight, bias = (t.requires_grad_() for t in (x, weight, bias))
        options = case.trains, _MOMENTUM, _EPS
        normal = torch.native_batch_norm(x, weight, bias, mean, var, *options)[0]
    else:
        x, residual, grad = (_by_sample(t, case) for t in (x, residual, grad))
        sizes = case.samples, len(weight), x[0, 0].numel(), len(weight) // case.group
        normal, *moments = torch.native_group_norm(x, weight, bias, *sizes, _EPS)
    z = (normal + residual if case.has_residual else normal).detach().requires_grad_()
    out = activation_named(z, case.activation, _SLOPE)
    gated = gradients_of(out, grad)[0] if case.activation else grad
    if case.is_batch_norm():
        found = gradients_of(normal, gated)
    else:
        backward = torch.ops.aten.native_group_norm_backward
        found = backward(gated, x, *moments, weight, *sizes, [True] * 3)
    grads = zip(("grad_x", "grad_weight", "grad_bias"), found, strict=True)
    return {"out": out, "again": out, "mean": mean, "var": var, "gated": gated, **dict(grads)}


def compare(kernels: Any, case: Case, device: Any = "cpu") -> None:
    """Raise unless the results are stock's in float64, but for rounding."""
    wanted = _stocks(case, inputs := _inputs(case, device))
    for name, got in _ours(kernels, case, inputs).items():
        exact = wanted[name].detach()
        got = _by_sample(got, case) if exact.dim() == 4 else got
        # A 16-bit gradient is rounded twice, as in stock.
        share = (4 if got.itemsize == 2 else 256) * torch.finfo(got.dtype).eps
        if not ((got.cpu() - exact).abs() <= share * (1 + exact.abs().max())).all():
            raise RuntimeError(f"it disagrees with stock PyTorch on {name} of {case}")


def cases() -> Iterator[Case]:
    """Each type and activation in both layouts, with runs that end in a ragged tail.

    The larger shapes have their sums split among blocks or threads, as those of real models do.
    """
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        for number, activation in enumerate(NORM_ACTIVATIONS):
            for shape in ((5, 3, 43), (67, 19, 1)):
                has_residual = activation in ("relu", "leaky_relu")
                yield Case(
                    shape, dtype, activation, activation != "leaky_relu", has_residual, number == 1
                )
        for shape, samples, group in _SPLIT:
            yield Case(shape, dtype, "silu" if group > 1 else "relu", samples=samples, group=group)


def check(kernels: Any, device: torch.device) -> None:
    def compare_all() -> None:
        for case in cases():
            compare(kernels, case, device)

    run_apart(device, compare_all)
