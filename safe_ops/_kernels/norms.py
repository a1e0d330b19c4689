"""The fused norms' kernels on buffers, and their comparison with stock's ops.

Only the native backends have this family. csrc/kernels/norm.h says what each tensor is.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .activations import ACTIVATIONS, NO_ACTIVATION, Activation
from .check import gradients_of, run_apart

_TENSORS = "x statistics other weight bias mean var out gated grad_weight grad_bias mask addend"
_BATCH, _RUNNING, _SAVED = range(3)
_MOMENTUM, EPS = 0.125, 2**-10
# Shapes, each with its samples and its group.
_SPLIT = [((13, 1, 2051), 1, 1), ((1100, 24, 1), 1, 1), ((3, 6, 50), 3, 3), ((1600, 24, 1), 2, 4)]


class Case(NamedTuple):
    shape: tuple[int, int, int]  # The first size counts the rows of all samples.
    dtype: torch.dtype
    activation: Activation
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


def run(kernels: Any, case: Case, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    x, residual, grad, weight, bias, mean, var = inputs.values()
    wide = torch.promote_types(case.dtype, torch.float32)
    statistics = x.new_zeros((case.samples, 5, x.size(1)), dtype=wide)
    shared: dict[str, Any] = {"x": x, "statistics": statistics}

    def launch(source: int, is_backward: bool, **tensors: Tensor | None) -> None:
        given = [{**shared, **tensors}.get(name) for name in _TENSORS.split()]
        options = source, _MOMENTUM, EPS, case.samples, case.group
        kernels.norm(*case.activation[:3], *options, is_backward, given)

    out, again, grad_x, gated = (torch.ones_like(x) for _ in range(4))
    grad_weight, grad_bias = torch.ones_like(weight), torch.ones_like(bias)
    source, other, mask = _BATCH if case.trains else _RUNNING, None, None
    if case.has_residual:
        other, mask = residual, x.new_zeros(x.numel(), dtype=torch.uint8)
    running = {"mean": mean, "var": var} if case.is_batch_norm() else {}
    launch(source, False, other=other, weight=weight, bias=bias, out=out, mask=mask, **running)
    launch(_SAVED, False, other=other, out=again)
    results = {"grad_weight": grad_weight, "grad_bias": grad_bias}
    results |= {"gated": gated} if case.has_residual else {}
    launch(source, True, other=grad, out=grad_x, mask=mask, **results)
    return {"out": out, "again": again, "grad_x": grad_x, **running, **results}


def _by_sample(t: Tensor, case: Case) -> Tensor:
    return t.unflatten(0, (case.samples, -1)).transpose(1, 2).contiguous()


def _stocks(case: Case, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    x, residual, grad, weight, bias, mean, var = (
        t.to("cpu", torch.float64, copy=True) for t in inputs.values()
    )
    if case.is_batch_norm():
        x, weight, bias = (t.requires_grad_() for t in (x, weight, bias))
        options = case.trains, _MOMENTUM, EPS
        normal = torch.native_batch_norm(x, weight, bias, mean, var, *options)[0]
    else:
        x, residual, grad = (_by_sample(t, case) for t in (x, residual, grad))
        sizes = case.samples, len(weight), x[0, 0].numel(), len(weight) // case.group
        normal, *moments = torch.native_group_norm(x, weight, bias, *sizes, EPS)
    z = (normal + residual if case.has_residual else normal).detach().requires_grad_()
    out = case.activation.stock(z)
    gated = grad if out is z else gradients_of(out, grad)[0]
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
    for name, got in run(kernels, case, inputs).items():
        exact = wanted[name].detach()
        got = _by_sample(got, case) if exact.dim() == 4 else got
        # A 16-bit gradient is rounded twice, as in stock.
        share = (4 if got.itemsize == 2 else 256) * torch.finfo(got.dtype).eps
        if not ((got.cpu() - exact).abs() <= share * (1 + exact.abs().max())).all():
            raise RuntimeError(f"it disagrees with stock PyTorch on {name} of {case}")


def cases() -> Iterator[Case]:
    """Each type and activation in both layouts, with runs that end in a ragged tail or do not.

    The larger shapes have their sums split among blocks or threads, as those of real models do.
    """
    activations = [NO_ACTIVATION, *(Activation(name, 0.25, 1.5) for name in ACTIVATIONS)]
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        for activation in activations:
            is_relu, leaks = activation.formula == "relu", activation.formula == "leaky_relu"
            for shape in ((5, 3, 43), (67, 19, 1), (67, 16, 1)):
                yield Case(shape, dtype, activation, not leaks, is_relu or leaks, is_relu)
        for shape, samples, group in _SPLIT:
            activation = Activation("silu" if group > 1 else "relu")
            yield Case(shape, dtype, activation, samples=samples, group=group)


def check(kernels: Any, device: torch.device) -> None:
    def compare_all() -> None:
        for case in cases():
            compare(kernels, case, device)

    run_apart(device, compare_all)
