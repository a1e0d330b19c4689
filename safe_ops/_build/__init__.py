"""Compiles csrc/ for the installed torch, keeps the result, and loads it."""

# ruff: noqa: F401
from . import first_use
from .cache import build_into, describe_cache, find, forget_failures, obtain
from .loading import load_module, open_library
from .targets import cpu_target, cuda_target, launcher_target, nvrtc_target, saved_target
from .tools import BuildError, Unsupported
