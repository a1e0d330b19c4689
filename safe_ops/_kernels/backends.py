"""Chooses the backend of each device, on first use."""

import functools
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._build import Unsupported, first_use
from . import native, norms, reference
from .check import check, run_apart

NAMES = ("cpp", "cuda", "triton", "torch", "nvrtc")


class Backend(NamedTuple):
    name: str
    kernels: Any
    reason: str


_CPU = torch.device("cpu")
_chosen: dict[torch.device, Backend] = {}
_with_norms: dict[torch.device, bool] = {}


def _load_triton(_: torch.device) -> Any:
    if sys.platform == "win32" and not importlib.util.find_spec("triton"):
        raise Unsupported("torch brings no Triton on Windows")
    from . import triton_launch

    return triton_launch


# The cuda backend has two builds of the same kernels.
_BUILDS = {"cuda": ["nvcc", "nvrtc"]}
_BACKENDS = {"nvcc": "cuda", "nvrtc": "cuda"}
_LOADERS: dict[str, Callable[[torch.device], Any]] = {
    "cpp": lambda _: native.load_cpu(),
    "nvcc": native.load_nvcc_build,
    "nvrtc": native.load_nvrtc_build,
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
    """The builds to try on a kind of device, and whether the user insists."""
    usual = {"cpu": ["cpp"], "cuda": ["nvcc", "nvrtc", "triton"]}.get(kind, [])
    name = forced()
    interpreted = kind == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if name == "torch":
        return [], True
    builds = _BUILDS.get(name or "", [name or ""])
    if builds[0] in usual or (name == "triton" and interpreted):
        return builds, True
    return usual, False


def _choose(device: torch.device) -> tuple[Backend, bool]:
    """The backend, and whether the user could get a better one."""
    candidates, insists = _candidates(device.type)
    failures: dict[str, Exception] = {}
    build, kernels = "torch", reference
    for candidate in candidates:
        try:
            loaded = _LOADERS[candidate](device)
            check(loaded, device, candidate != "triton")  # It compiles each type anew.
        except Exception as error:
            failures[candidate] = error
            if insists and candidate == candidates[-1]:
                causes = "; ".join(dict.fromkeys(map(str, failures.values())))
                raise RuntimeError(
                    f"SAFE_OPS_BACKEND={forced()} cannot run on {device}: {causes}"
                ) from error
        else:
            build, kernels = candidate, loaded
            break
    name = _BACKENDS.get(build, build)
    reason = "; ".join(f"{failed} is unavailable: {error}" for failed, error in failures.items())
    reason = reason or (
        "set by SAFE_OPS_BACKEND" if insists else "the first choice for this device"
    )
    if name != build:
        return Backend(name, kernels, f"built by {build}; {reason}"), False
    is_mendable = any(not isinstance(error, Unsupported) for error in failures.values())
    return Backend(name, kernels, reason), is_mendable


def backend_for(device: torch.device) -> Backend:
    if backend := _chosen.get(device):
        return backend
    if device.type == "cpu":
        device = _CPU
    elif device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    with first_use.lock:
        if device in _chosen:
            return _chosen[device]
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return _while_capturing()
        backend, is_mendable = _choose(device)
        _chosen[device] = backend
        if backend.name in ("cpp", "cuda"):
            native.load_cpu().serve(str(device), True)
    if is_mendable:
        warnings.warn(
            f"safe_ops is using its {backend.name} backend on {device}, which gives "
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
            f"SAFE_OPS_BACKEND={forced()} cannot start inside a CUDA graph capture. "
            "Warm up first, or call safe_ops.active_backend('cuda')."
        )
    return Backend("torch", reference, "a CUDA graph is being captured")


def has_norms(device: torch.device) -> bool:
    """Whether the fused norms run here. If they fail their check, the other ops still do."""
    backend = backend_for(device)
    if backend.name not in ("cpp", "cuda") or device in _with_norms:
        return _with_norms.get(device, False)
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return False
    try:
        with first_use.lock:
            norms.check(backend.kernels, device)
            groups_keep_layout(device)
            native.load_cpu().serve_norms(str(device), True)
            _with_norms[device] = True
    except Exception as error:
        _with_norms[device] = False
        message = f"safe_ops is using stock's norms on {device}, and not its fused ones: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return _with_norms[device]


@functools.cache
def groups_keep_layout(device: torch.device) -> bool:
    """Whether stock's group norm keeps a tensor channels-last. On a GPU, older ones do not."""
    found: list[bool] = []

    def probe() -> None:
        x = torch.ones(2, 2, 2, 4, dtype=torch.float32, device=device).permute(0, 3, 1, 2)
        found.append(not torch.group_norm(x, 2).is_contiguous())

    run_apart(device, probe)
    return found[0]


def extension() -> Any:
    """The C++ extension, or None where the CPU does without it."""
    backend = backend_for(_CPU)
    return backend.kernels if backend.name == "cpp" else None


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
