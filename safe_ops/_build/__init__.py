"""Compiles csrc/ for the installed torch, keeps the result, and loads it."""

from .cache import build_into, cache_folders, find, obtain
from .compile import BuildError
from .loading import load_module, open_library
from .recipes import cpu_recipe, cuda_recipe, saved_recipe

__all__ = [
    "BuildError",
    "build_into",
    "cache_folders",
    "cpu_recipe",
    "cuda_recipe",
    "find",
    "load_module",
    "obtain",
    "open_library",
    "saved_recipe",
]
