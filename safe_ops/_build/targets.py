"""What to compile, with which flags, and the key that names the result."""

import hashlib
import platform
import sys
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from .. import _torch as internals
from .._torch.hooks import HAS_STORAGE_CALLBACK

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the sources inside the package; a checkout has them beside it.
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
TORCH = Path(torch.__file__).parent

# No -march=native and no fast-math: the binary must suit any processor of its family,
# and keep NaN. Nothing here reads the floating-point flags, though.
LOOP_FLAGS = ("-std=c++20", "-O3", "-fno-trapping-math", "-ffp-contract=off")
ISA_FLAGS = {
    "plain": (),
    "avx2": ("-mavx2", "-mf16c", "-mfma"),
    "avx512": ("-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"),
    "neon": (),
}
_FAMILIES = {"x86_64": ("avx2", "avx512"), "aarch64": ("neon",), "arm64": ("neon",)}
_TARGETING = ("-gencode", "-arch")
_CUDA_FOLDERS = ("kernels", "kernels/cuda")
_SHARED = ("-fPIC", "-fvisibility=hidden")


@dataclass(frozen=True)
class Unit:
    """Sources that are compiled as one, since torch's headers dominate the time."""

    sources: tuple[str, ...]
    flags: tuple[str, ...]
    uses_torch: bool = False


@dataclass(frozen=True)
class Target:
    name: str
    folders: tuple[str, ...]  # Of csrc/, each without the folders in it. csrc/ itself counts too.
    units: tuple[Unit, ...]
    link_flags: tuple[str, ...]
    variant: str = ""
    program: str = ""  # For NVRTC, which takes text. It follows from the sources.

    @property
    def stem(self) -> str:
        """The name and a digest of all that the binary depends on, save its variant."""
        digest = hashlib.sha256()
        for path in sorted(p for name in ("", *self.folders) for p in (SOURCES / name).glob("*")):
            if path.suffix in (".h", ".cpp", ".cu"):
                digest.update(path.read_bytes())
        flags = [[f for f in u.flags if not f.startswith(_TARGETING)] for u in self.units]
        host = sys.implementation.cache_tag, getattr(sys, "abiflags", ""), sys.platform
        facts = flags, self.link_flags, torch.version.git_version, host
        digest.update(repr(facts).encode())
        return (
            f"{self.name}-torch{torch.__version__}-{platform.machine()}-{digest.hexdigest()[:16]}"
        )

    def label(self, compiler: str) -> str:
        """How the name of what a compiler of this version makes begins."""
        return f"{self.stem}{self.variant}-by{hashlib.sha256(compiler.encode()).hexdigest()[:8]}"


def include_folders() -> list[str]:
    folders = [TORCH / "include", Path(sysconfig.get_path("include"))]
    if not (TORCH / "include" / "pybind11").is_dir():
        # Under conda, torch's libraries are links into the environment, which has the headers.
        folders += [
            library.resolve().parents[1] / "include" for library in TORCH.glob("lib/libc10.*")
        ]
    return [str(folder) for folder in folders if folder != Path("/usr/include")]


def loop_flags(isa: str) -> tuple[str, ...]:
    return (*LOOP_FLAGS, f"-DSAFE_OPS_ISA={isa}", f"-DSAFE_OPS_{isa}", *ISA_FLAGS[isa])


def _torch_flags() -> tuple[str, ...]:
    # Some of torch's classes have more members without NDEBUG, which its wheels define.
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    pybind11 = [f'-D{name}="{tag}"' for name, tag in internals.PYBIND11_TAGS.items() if tag]
    # With the last, its headers no longer declare every op, which saves half the time.
    return "-std=c++20", "-O2", "-DNDEBUG", abi, *pybind11, "-DAT_PER_OPERATOR_HEADERS"


_TORCH_LIBRARIES = ("-lc10", "-ltorch_cpu", "-ltorch", "-ltorch_python")
_FROM_PYTHON = ("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()


def saved_target() -> Target:
    """The guards' watch on saved tensors. It is built apart, as only they need it."""
    core = "listener", "watch", "record", "stale_reads", "cheap_ops", "dropped"
    flags = [*_torch_flags(), *_SHARED]
    if HAS_STORAGE_CALLBACK:
        flags.append("-DSAFE_OPS_STORAGE_CALLBACK")
    units = tuple(
        Unit(tuple(f"saved/{name}.cpp" for name in part), tuple(flags), True)
        for part in (("module", "escapes", "splits", "contents", "recompute", "softmax"), core)
    )
    return Target("saved", ("saved",), units, (*_TORCH_LIBRARIES, *_FROM_PYTHON))


def cpu_target() -> Target:
    # One unit reads torch's headers once. Its time goes into calls, so -O2 would gain nothing.
    parts = "module python primitives cpu_launch backward activation scatter pooling patch readers"
    parts += " compiled_autograd fill heap norm_primitives norm_operators norm"
    parts += " norm_gradients operators"
    flags = *_torch_flags(), "-O1", *_SHARED
    heavy = Unit(tuple(f"ops/{name}.cpp" for name in parts.split()), flags, True)
    loops = [
        Unit(("kernels/cpu/loops.cpp",), (*loop_flags(isa), *_SHARED))
        for isa in ("plain", *_FAMILIES.get(platform.machine(), ()))
    ]
    link = (*_TORCH_LIBRARIES, *_FROM_PYTHON)
    return Target("cpu", ("kernels", "kernels/cpu", "ops"), (heavy, *loops), link)


def launcher_target() -> Target:
    """The host's side of NVRTC's kernels."""
    unit = Unit(("kernels/cuda/driver.cpp",), (*_torch_flags(), "-O1", *_SHARED), True)
    return Target("launcher", _CUDA_FOLDERS, (unit,), ("-ldl",))


def nvrtc_target(architecture: int, program: str) -> Target:
    """The same kernels as ``cuda_target``, as a cubin for the launcher."""
    flags = "-std=c++17", "-fmad=false", "-default-device", f"-arch=sm_{architecture}"
    return Target("nvrtc", _CUDA_FOLDERS, (Unit((), flags),), (), f"-sm{architecture}", program)


def cuda_target(architectures: Iterable[int] = ()) -> Target:
    """The CUDA kernels for these architectures (80 for sm_80), with PTX for later ones."""
    archs = sorted(set(architectures))
    targets = [f"-gencode=arch=compute_{a},code=sm_{a}" for a in archs]
    targets += [f"-gencode=arch=compute_{a},code=compute_{a}" for a in archs[-1:]]
    shared = f"-Xcompiler={','.join(_SHARED)}"
    units = (
        Unit(("kernels/cuda/kernels.cu",), ("-std=c++17", "-O3", "-fmad=false", shared, *targets)),
        Unit(("ops/cuda_stream.cpp",), (*_torch_flags(), shared), True),
    )
    variant = "".join(f"-sm{a}" for a in archs)
    return Target("cuda", (*_CUDA_FOLDERS, "ops"), units, ("-lc10", "-lc10_cuda"), variant)
