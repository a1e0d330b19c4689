"""Loads csrc/saved/, which hears of a write before it is made."""

import functools
import itertools
import os
import warnings
from typing import Any

from .. import _build
from .. import _torch_internals as internals
from .._kernels import backends, native
from . import sites

_ticks = itertools.count(1)
_module: Any = None


def loaded() -> Any:
    """The watcher if it has been loaded, and else None."""
    return _module


def load() -> Any:
    global _module
    module = _module or _build.load_module(_build.saved_recipe())
    if _module is None:  # Another thread may have finished meanwhile.
        _module = module
        module.connect(sites.locate_writer, sites.INNER_FOLDERS)
        native.load_cpu().set_write_listener(module.around_write)
        internals.route_custom_op_bumps(module.announce_and_bump)
        os.register_at_fork(
            before=module.before_fork,
            after_in_parent=module.after_fork_in_parent,
            after_in_child=module.after_fork_in_child,
        )
        if not _build.HAS_STORAGE_CALLBACK:
            for method in internals.pointer_methods():
                module.intercept(method, False)
            module.intercept(internals.version_bumper(), True)
    return module


@functools.cache
def _load_or_warn() -> Any:
    try:
        return load()
    except _build.BuildError as error:
        if backends.forced() == "cpp":
            raise RuntimeError(f"SAFE_OPS_BACKEND=cpp cannot run the guards: {error}") from error
        warnings.warn(
            "safe_ops's guards will copy every saved tensor that they cannot share, and "
            f"recompute() will be slower, because {error}.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None


def get() -> Any:
    """The watcher, or None where the CPU does without the extension."""
    return _load_or_warn() if backends.extension() else None


def now(watcher: Any) -> int:
    """A clock that orders saves and writes."""
    return watcher.now() if watcher else next(_ticks)
