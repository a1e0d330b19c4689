"""The ``cpp`` and ``cuda`` backends: loading the extension, and building it if need be."""

import ctypes
import re
import struct
from collections.abc import Callable, Iterable, Sequence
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
        _extension = _build.load_module(_build.cpu_recipe())
    return _extension


def loaded() -> Any:
    """The extension if it has been loaded, and else None."""
    return _extension


def runs_on(binary: Path, architectures: Iterable[int]) -> bool:
    """Whether a binary has machine code for each of these GPUs, or else PTX, as nvcc's has."""
    built = [int(a) for a in re.findall(r"-sm(\d+)", binary.name)]
    has_ptx = binary.suffix != ".cubin"
    return all(
        (has_ptx and max(built) <= need) or any(a // 10 == need // 10 and a <= need for a in built)
        for need in architectures
    )


def visible_architectures() -> list[int]:
    devices = range(torch.cuda.device_count())
    return [10 * a + b for a, b in map(torch.cuda.get_device_capability, devices)]


def _open(recipe: Any, architectures: Sequence[int], load: Callable[[Path], Any]) -> Any:
    found = (path for path in _build.find(recipe) if runs_on(path, architectures))
    return _build.open_library(recipe, found, load)


def load_nvcc_build(architectures: Sequence[int] = ()) -> Any:
    """The extension, with nvcc's kernels for these architectures or for the visible GPUs."""
    extension, wanted = load_cpu(), architectures or visible_architectures()
    library = _open(_build.cuda_recipe(wanted), wanted, lambda path: ctypes.CDLL(str(path)))
    table = library.safe_ops_cuda_kernels
    table.restype = ctypes.c_void_p
    extension.set_kernels("cuda", table())
    return extension


def nvrtc_recipe(architecture: int) -> Any:
    return _build.nvrtc_recipe(architecture, load_cpu().cuda_entry_points())


def _read_cubin(path: Path) -> bytes:
    """The driver is not told an image's size, and would read past the end of a short one."""
    image = path.read_bytes()
    if len(image) < 64 or not image.startswith(b"\x7fELF"):
        raise OSError("it is no cubin")
    programs, sections, *sizes = struct.unpack_from("<32x2Q6x4H", image)
    if max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3]) > len(image):
        raise OSError("it is cut short")
    return image


def cubins_for(architectures: Sequence[int]) -> list[bytes]:
    cubins = {a: _open(nvrtc_recipe(a), [a], _read_cubin) for a in set(architectures)}
    return [cubins[a] for a in architectures]


def load_nvrtc_build(architectures: Sequence[int] = ()) -> Any:
    """The same with NVRTC's kernels. The architectures are those of the devices, in order."""
    extension, cubins = load_cpu(), cubins_for(architectures or visible_architectures())
    extension.set_kernels("cuda", extension.open_driver(DRIVER, TORCH_CUDA, cubins))
    return extension
