"""Compiles csrc/ for the installed torch, and keeps the result."""

from .cache import build_into, cache_folders, find, obtain
from .compile import BuildError
from .recipes import cpu_recipe, cuda_recipe

__all__ = [
    "BuildError",
    "build_into",
    "cache_folders",
    "cpu_recipe",
    "cuda_recipe",
    "find",
    "obtain",
]
