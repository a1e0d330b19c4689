"""The ``cpp`` and ``cuda`` backends: loading the extension, and building it if need be."""

import ctypes
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from .. import _build

_extension: Any = None


def load_cpu() -> Any:
    """The extension module, whose functions are the kernels."""
    global _extension
    if _extension is None:
        _extension = _build.load_module(_build.cpu_recipe())
    return _extension


def loaded() -> Any:
    """The extension if it has been loaded, and else None."""
    return _extension


def runs_on(library: Path, architectures: Iterable[int]) -> bool:
    """Whether a library has machine code, or else PTX, for each of these GPUs."""
    built = [int(a) for a in re.findall(r"-sm(\d+)", library.name)]
    return all(
        max(built) <= need or any(a // 10 == need // 10 and a <= need for a in built)
        for need in architectures
    )


def load_cuda(architectures: Iterable[int] | None = None) -> Any:
    """The extension, with kernels for these architectures or for the visible GPUs."""
    if architectures is None:
        devices = range(torch.cuda.device_count())
        architectures = [10 * a + b for a, b in map(torch.cuda.get_device_capability, devices)]
    wanted = list(architectures)
    recipe = _build.cuda_recipe(wanted)
    found = (path for path in _build.find(recipe) if runs_on(path, wanted))
    table = _build.open_library(
        recipe, found, lambda path: ctypes.CDLL(str(path))
    ).safe_ops_cuda_kernels
    table.restype = ctypes.c_void_p
    extension = load_cpu()
    extension.set_cuda_kernels(table())
    return extension
