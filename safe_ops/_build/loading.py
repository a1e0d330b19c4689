"""Opens a built library, and builds it first if need be."""

import importlib.util
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from . import cache
from .compile import BuildError
from .recipes import Recipe

_failures: dict[str, BuildError] = {}


def open_library(recipe: Recipe, found: Iterable[Path], load: Callable[[Path], Any]) -> Any:
    damaged = None
    for path in found:
        try:
            return load(path)
        except (ImportError, OSError):  # Built against another system's libraries, say.
            damaged = path
    path = cache.obtain(recipe, damaged=damaged)
    try:
        return load(path)
    except (ImportError, OSError) as error:
        raise BuildError(f"{path} does not load: {error}") from error


def load_module(recipe: Recipe) -> Any:
    """A recipe's extension module. A build that has failed is not tried again."""

    def load(path: Path) -> Any:
        spec = importlib.util.spec_from_file_location(f"safe_ops_{recipe.name}", path)
        if spec is None or spec.loader is None:
            raise ImportError("it is not an extension module")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    if recipe.name not in _failures:
        try:
            return open_library(recipe, cache.find(recipe), load)
        except BuildError as error:
            _failures[recipe.name] = error
    raise _failures[recipe.name]
