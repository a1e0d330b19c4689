"""The ``cpp`` and ``cuda`` backends: loading the extension, and building it if need be."""

import ctypes
import importlib.util
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from .. import _build
from .._build.recipes import Recipe

_extension: Any = None
_failure: _build.BuildError | None = None


def _open(recipe: Recipe, found: Iterable[Path], load: Callable[[Path], Any]) -> Any:
    damaged = None
    for path in found:
        try:
            return load(path)
        except (ImportError, OSError):  # Built against another system's libraries, say.
            damaged = path
    path = _build.obtain(recipe, damaged=damaged)
    try:
        return load(path)
    except (ImportError, OSError) as error:
        raise _build.BuildError(f"{path} does not load: {error}") from error


def _import(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location("safe_ops_native", path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not an extension module")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_cpu() -> Any:
    """The extension module, whose functions are the kernels."""
    global _extension, _failure
    if _failure:
        raise _failure
    if _extension is None:
        recipe = _build.cpu_recipe()
        try:
            _extension = _open(recipe, _build.find(recipe), _import)
        except _build.BuildError as error:
            _failure = error
            raise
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
    table = _open(recipe, found, lambda path: ctypes.CDLL(str(path))).safe_ops_cuda_kernels
    table.restype = ctypes.c_void_p
    extension = load_cpu()
    extension.set_cuda_kernels(table())
    return extension
