"""Compiles csrc/ for the installed torch, keeps the result, and loads it."""

from . import first_use
from .cache import build_into, describe_cache, find, forget_failures, obtain
from .loading import load_module, open_library
from .targets import cpu_target, cuda_target, launcher_target, nvrtc_target, saved_target
from .tools import BuildError, Unsupported

__all__ = [
    "BuildError",
    "Unsupported",
    "build_into",
    "cpu_target",
    "cuda_target",
    "describe_cache",
    "find",
    "first_use",
    "forget_failures",
    "launcher_target",
    "load_module",
    "nvrtc_target",
    "obtain",
    "open_library",
    "saved_target",
]
