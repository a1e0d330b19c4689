"""Chooses the backend of each kind of device, on first use."""

import os
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch

from . import native, reference
from .check import check
from .interface import Kernels

NAMES = ("cpp", "cuda", "triton", "torch")


class Backend(NamedTuple):
    name: str
    kernels: Kernels
    reason: str


_chosen: dict[str, Backend] = {}
_lock = threading.RLock()


def _load_triton() -> Any:
    from . import triton_launch

    return triton_launch


_LOADERS: dict[str, Callable[[], Any]] = {
    "cpp": native.load_cpu,
    "cuda": native.load_cuda,
    "triton": _load_triton,
}


def forced() -> str | None:
    name = os.environ.get("SAFE_OPS_BACKEND") or None
    if name is not None and name not in NAMES:
        raise ValueError(
            f"SAFE_OPS_BACKEND is {name!r}, which is no backend. "
            f"Use one of {', '.join(NAMES)}, or unset it."
        )
    return name


def _candidates(kind: str) -> tuple[list[str], bool]:
    """The backends to try on a kind of device, and whether the user insists."""
    usual = {"cpu": ["cpp"], "cuda": ["cuda", "triton"]}.get(kind, [])
    name = forced()
    interpreted = kind == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if name == "torch":
        return [], True
    if name in usual or (name == "triton" and interpreted):
        return [cast(str, name)], True
    return usual, False


def _choose(device: torch.device) -> tuple[Backend, list[str]]:
    candidates, insists = _candidates(device.type)
    failures: list[str] = []
    name, kernels = "torch", cast(Kernels, reference)
    for candidate in candidates:
        try:
            loaded = _LOADERS[candidate]()
            check(loaded, device, candidate != "triton")  # It compiles each type anew.
        except Exception as error:
            if insists:
                raise RuntimeError(
                    f"SAFE_OPS_BACKEND={candidate} cannot run on {device.type}: {error}"
                ) from error
            failures.append(f"{candidate} is unavailable: {error}")
        else:
            name, kernels = candidate, loaded
            break
    reason = "set by SAFE_OPS_BACKEND" if insists else "the first choice for this device"
    return Backend(name, kernels, "; ".join(failures) or reason), failures


def backend_for(device: torch.device) -> Backend:
    if backend := _chosen.get(device.type):
        return backend
    if device.type == "cuda":
        if torch.cuda.is_current_stream_capturing():
            return _while_capturing()
        if device.index is None:  # The check's own thread would take the first GPU.
            device = torch.device("cuda", torch.cuda.current_device())
    with _lock:
        if device.type in _chosen:
            return _chosen[device.type]
        backend, failures = _choose(device)
        _chosen[device.type] = backend
        if backend.name in ("cpp", "cuda"):
            native.load_cpu().serve(device.type, True)
    if failures:
        warnings.warn(
            f"safe_ops is using its {backend.name} backend on {device.type}, which gives "
            f"the same results more slowly, because {backend.reason}. "
            f"Set SAFE_OPS_BACKEND={backend.name} to accept this quietly.",
            RuntimeWarning,
            stacklevel=2,
        )
    return backend


def _while_capturing() -> Backend:
    """The check reads results back, which a CUDA graph capture forbids."""
    candidates, insists = _candidates("cuda")
    if candidates and insists:
        raise RuntimeError(
            f"SAFE_OPS_BACKEND={candidates[0]} cannot start inside a CUDA graph capture. "
            "Warm up first, or call safe_ops.active_backend('cuda')."
        )
    return Backend("torch", cast(Kernels, reference), "a CUDA graph is being captured")


def extension() -> Any:
    """The C++ extension, or None where the CPU does without it."""
    backend = _chosen.get("cpu") or backend_for(torch.device("cpu"))
    return backend.kernels if backend.name == "cpp" else None


def reset() -> None:
    """Choose again on next use. Tests use this to run every backend in one process."""
    with _lock:
        for kind, backend in _chosen.items():
            if backend.name in ("cpp", "cuda"):
                native.load_cpu().serve(kind, False)
        _chosen.clear()


def active_backend(device: torch.device | str | int) -> str:
    """Name the backend that serves a device, building and checking it if need be.

    Returns ``"cpp"``, ``"cuda"``, ``"triton"`` or ``"torch"``.

    >>> active_backend("meta")
    'torch'
    """
    device = torch.device(device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise RuntimeError(f"active_backend: torch sees no GPU, so none serves {device}")
    return backend_for(device).name
