"""The fused batch norm's kernels on buffers, and their comparison with stock's ops.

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


class Case(NamedTuple):
    shape: tuple[int, int, int]
    dtype: torch.dtype
    activation: str | None
    trains: bool = True
    has_residual: bool = False
    has_narrow_parameters: bool = False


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
    _, channels, inner = case.shape
    wide = torch.promote_types(case.dtype, torch.float32)
    shared: dict[str, Any] = {"x": x, "statistics": x.new_zeros((5, channels), dtype=wide)}

    def run(source: int, is_backward: bool, **tensors: Tensor | None) -> None:
        given = [{**shared, **tensors}.get(name) for name in _TENSORS.split()]
        kernels.norm(case.activation or "none", _SLOPE, source, _MOMENTUM, _EPS, is_backward, given)

    out, again, grad_x, gated = (torch.ones_like(x) for _ in range(4))
    grad_weight, grad_bias = torch.ones_like(weight), torch.ones_like(bias)
    source, other, mask = _BATCH if case.trains else _RUNNING, None, None
    if case.has_residual:
        run_length = channels if inner == 1 else inner
        count = x.numel() // run_length * ((run_length + 7) // 8)
        other, mask = residual, x.new_zeros(count, dtype=torch.uint8)
    run(
        source, False, other=other, weight=weight, bias=bias, mean=mean, var=var, out=out, mask=mask
    )
    run(_SAVED, False, other=other, out=again)
    results = {"grad_weight": grad_weight, "grad_bias": grad_bias}
    results |= {"gated": gated} if case.has_residual else {}
    run(source, True, other=grad, out=grad_x, mask=mask, **results)
    return {"out": out, "again": again, "mean": mean, "var": var, "grad_x": grad_x, **results}


def _stocks(case: Case, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    x, residual, grad, weight, bias, mean, var = (
        t.to("cpu", torch.float64, copy=True) for t in inputs.values()
    )
    x, weight, bias = (t.requires_grad_() for t in (x, weight, bias))
    normal = torch.native_batch_norm(x, weight, bias, mean, var, case.trains, _MOMENTUM, _EPS)[0]
    z = (normal + residual if case.has_residual else normal).detach().requires_grad_()
    out = activation_named(z, case.activation, _SLOPE)
    gated = gradients_of(out, grad)[0] if case.activation else grad
    grads = zip(("grad_x", "grad_weight", "grad_bias"), gradients_of(normal, gated), strict=True)
    return {"out": out, "again": out, "mean": mean, "var": var, "gated": gated, **dict(grads)}


def compare(kernels: Any, case: Case, device: Any = "cpu") -> None:
    """Raise unless the results are stock's in float64, but for rounding."""
    wanted = _stocks(case, inputs := _inputs(case, device))
    for name, got in _ours(kernels, case, inputs).items():
        exact = wanted[name].detach()
        # A 16-bit gradient is rounded twice, as in stock.
        share = (4 if got.itemsize == 2 else 256) * torch.finfo(got.dtype).eps
        if not ((got.cpu() - exact).abs() <= share * (1 + exact.abs().max())).all():
            raise RuntimeError(f"it disagrees with stock PyTorch on {name} of {case}")


def _cases() -> Iterator[Case]:
    """Each type and activation in both layouts, with runs that end in a ragged tail."""
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        for number, activation in enumerate(NORM_ACTIVATIONS):
            for shape in ((5, 3, 43), (67, 19, 1)):
                has_residual = activation in ("relu", "leaky_relu")
                yield Case(
                    shape, dtype, activation, activation != "leaky_relu", has_residual, number == 1
                )


def check(kernels: Any, device: torch.device) -> None:
    def compare_all() -> None:
        for case in _cases():
            compare(kernels, case, device)

    run_apart(device, compare_all)
