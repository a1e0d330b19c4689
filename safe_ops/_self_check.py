"""One real call through each public feature, for ``python -m safe_ops``."""

import contextlib
import io
from collections.abc import Callable

import torch
from torch import Tensor, nn

from . import functional, modules
from ._guard import InplaceError, diagnose, protect
from ._kernels.backends import backend_for, has_norms
from ._memory.convert import convert, fuse, revert
from ._memory.recompute import recompute
from ._memory.report import memory_report
from ._ops import stock
from ._patch.patching import patch

Layer = Callable[[Tensor], Tensor]


def _gradient(layer: Layer, device: torch.device, overwrites: bool) -> Tensor:
    torch.manual_seed(0)
    x = torch.linspace(-7, 7, 96, device=device).view(2, 6, 8).requires_grad_()
    out = layer(x.clone())
    return torch.autograd.grad((out.add_(1) if overwrites else out + 1).square().sum(), x)[0]


def _compare(ours: Layer, theirs: Layer, device: torch.device, overwrites: bool = True) -> None:
    if not torch.equal(_gradient(ours, device, overwrites), _gradient(theirs, device, False)):
        raise RuntimeError("its gradient differs from stock PyTorch's")


def _ops(device: torch.device) -> None:
    mask = torch.arange(8, device=device) % 3 == 0
    arguments = {
        "threshold": (0.5, 2.0),
        "masked_fill": (mask, -2.0),
        "masked_zero": (mask,),
        "add_relu": (mask.float(),),
        "relu_max_pool2d": (2,),
    }

    def bound(function: Callable[..., Tensor], name: str) -> Layer:
        return lambda x: function(x, *arguments.get(name, ()))

    for name in set(functional.__all__) - {"batch_norm_act", "group_norm_act"}:
        theirs = getattr(stock, name, None) or getattr(nn.functional, name)
        _compare(bound(getattr(functional, name), name), bound(theirs, name), device)


def _modules(device: torch.device) -> None:
    for inplace in (False, True):
        _compare(modules.SafeReLU(inplace), torch.relu, device)


def _patch(device: torch.device) -> None:
    def patched(x: Tensor) -> Tensor:
        with patch(ops="all"):
            return _network()(x)

    _compare(patched, _network(), device)


def _network() -> nn.Module:
    return nn.Sequential(nn.Hardtanh(), nn.AvgPool2d(2), nn.MaxPool2d(1), nn.ReLU())


def _convert(device: torch.device) -> None:
    _compare(convert(_network()), revert(convert(_network())), device)


def _fuse(device: torch.device) -> None:
    model = nn.Sequential(nn.BatchNorm1d(6), nn.SiLU()).to(device)
    wanted = _gradient(model, device, overwrites=False)
    for layer in (fuse(model), modules.SafeBatchNormAct1d(6, device=device, activation="silu")):
        torch.testing.assert_close(_gradient(layer, device, True), wanted, atol=1e-4, rtol=1e-4)
    backend = backend_for(device)
    if backend.name in ("cpp", "cuda") and not has_norms(device):
        raise RuntimeError("its kernels have failed their check")


def _memory_report(device: torch.device) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        kept = memory_report(_network(), torch.ones(2, 8, 8, device=device).requires_grad_()).kept
    if not kept["convert()"] < kept["stock"]:
        raise RuntimeError("it shows no gain from convert()")


def _recompute(device: torch.device) -> None:
    def layer(x: Tensor) -> Tensor:
        return x.cumsum(-1).sin().cos().square()

    _compare(recompute(layer), layer, device, overwrites=False)


def _protect(device: torch.device) -> None:
    _compare(protect(torch.tanh), torch.tanh, device)


def _diagnose(device: torch.device) -> None:
    with contextlib.suppress(InplaceError), diagnose():
        _gradient(torch.tanh, device, overwrites=True)
        raise RuntimeError("it has missed an overwritten tensor")


def _backend(device: torch.device) -> None:
    from ._backend import compile_graph  # It imports much of torch's compiler.

    model = nn.Sequential(nn.BatchNorm1d(6), nn.SiLU()).to(device)
    got = _gradient(torch.compile(model, backend=compile_graph), device, overwrites=False)
    torch.testing.assert_close(got, _gradient(model, device, False), atol=1e-4, rtol=1e-4)


# By the name of each feature, a function that raises unless it works on a device.
CHECKS = {
    "the ops": _ops,
    "the Safe modules": _modules,
    "patch()": _patch,
    "convert()": _convert,
    "fuse()": _fuse,
    'torch.compile(backend="safe_ops")': _backend,
    "memory_report()": _memory_report,
    "recompute()": _recompute,
    "protect()": _protect,
    "diagnose()": _diagnose,
}
