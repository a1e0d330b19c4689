"""The ``cpp`` and ``cuda`` backends: loading the extension, and building it if need be."""

import ctypes
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .. import _build

# What NVRTC's build is launched through.
DRIVER, TORCH_CUDA = "libcuda.so.1", "libtorch_cuda.so"

_extension: Any = None


def load_cpu() -> Any:
    """The extension module, whose functions are the kernels."""
    global _extension
    if _extension is None:
        with _build.first_use.lock:
            _extension = _extension or _build.load_module(_build.cpu_target())
    return _extension


def loaded() -> Any:
    """The extension if it has been loaded, and else None."""
    return _extension


def runs_on(binary: Path, need: int) -> bool:
    """Whether a binary has machine code for this GPU, or else PTX, as nvcc's has."""
    built = [int(a) for a in re.findall(r"-sm(\d+)", binary.name)]
    has_ptx = binary.suffix != ".cubin"
    return (has_ptx and max(built) <= need) or any(
        a // 10 == need // 10 and a <= need for a in built
    )


def architecture_of(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def _open(target: Any, architecture: int, load: Callable[[Path], Any]) -> Any:
    found = (path for path in _build.find(target) if runs_on(path, architecture))
    return _build.open_library(target, found, load)


def nvcc_library(architecture: int) -> ctypes.CDLL:
    target = _build.cuda_target([architecture])
    return _open(target, architecture, lambda path: ctypes.CDLL(str(path)))


def load_nvcc_build(device: torch.device) -> Any:
    """The extension, with nvcc's kernels for this GPU."""
    extension, table = load_cpu(), nvcc_library(architecture_of(device)).safe_ops_cuda_kernels
    table.restype = ctypes.c_void_p
    extension.set_kernels(str(device), table())
    return extension


@functools.cache
def launcher() -> Any:
    return _build.load_module(_build.launcher_target())


def nvrtc_target(architecture: int) -> Any:
    return _build.nvrtc_target(architecture, launcher().entry_points())


def cubin_for(architecture: int) -> bytes:
    return _open(nvrtc_target(architecture), architecture, Path.read_bytes)


def load_nvrtc_build(device: torch.device) -> Any:
    """The same with NVRTC's kernels."""
    extension, cubin = load_cpu(), cubin_for(architecture_of(device))
    kernels = launcher().open_driver(DRIVER, TORCH_CUDA, device.index, cubin)
    extension.set_kernels(str(device), kernels)
    return extension
