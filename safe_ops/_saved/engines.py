"""Chooses each feature's engine, once, by probing the hooks that it would stand on."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .._build import BuildError, first_use
from .._kernels import backends
from .._torch import hooks
from .._torch.probes import Trial
from . import native
from .engine import Engine
from .plain.engine import PLAIN

# Installs a feature's hooks on an engine, and lists them with the trials to probe them under.
Prepare = Callable[[Any], list[tuple[list[hooks.Hook], Trial]]]

_chosen: dict[tuple[str, bool], Engine] = {}
_warned: set[str] = set()


def _failures(engine: Engine, prepare: Prepare) -> str:
    groups, failures = prepare(engine), list[str]()
    for group in groups:
        failures += first_use.on_new_thread(functools.partial(hooks.failing, *group))
    return "; ".join(dict.fromkeys(failures))


def may_be_native() -> bool:
    return native.IS_SUPPORTED and backends.extension() is not None


def why_not_native(feature: str, prepare: Prepare) -> str:
    """Empty if the native engine builds, and passes this feature's probes."""
    try:
        failures = _failures(native.load(), prepare)
        reason = failures and f"torch {torch.__version__} does not call its hook on {failures}"
    except BuildError as error:
        reason = str(error)
    if reason and backends.forced() == "cpp":
        raise RuntimeError(f"SAFE_OPS_BACKEND=cpp cannot run {feature}(): {reason}")
    return reason


def _choose(feature: str, prepare: Prepare, tries_native: bool) -> Engine:
    reason = why_not_native(feature, prepare) if tries_native else ""
    if tries_native and not reason:
        return native.load()
    if failures := _failures(PLAIN, prepare):
        raise hooks.refusal(feature, failures)
    if reason and reason not in _warned:
        _warned.add(reason)
        warnings.warn(
            f"safe_ops is using its plain engine for {feature}(), which is slower and must copy "
            f"every saved tensor, because {reason}.",
            RuntimeWarning,
            stacklevel=2,
        )
    return PLAIN


def choose(feature: str, prepare: Prepare) -> Engine:
    """The native engine if it builds and passes its probes, or else the plain one if that does."""
    key = feature, may_be_native()
    if key not in _chosen:
        with first_use.lock:
            if key not in _chosen:
                _chosen[key] = _choose(feature, prepare, key[1])
    return _chosen[key]
