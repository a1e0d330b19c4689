"""Finds the user's line on the stack. The barrier knows a site by its number."""

import functools
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from traceback import FrameSummary
from types import FrameType
from typing import NamedTuple

import torch

from .. import _torch_internals as internals

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_OPTIMIZERS = _TORCH + "optim" + os.sep
_EARLY_BUMPERS = tuple(_TORCH + os.path.normpath(path) for path in internals.EARLY_BUMPERS)
_BETWEEN = _OURS, _TORCH + os.path.join("autograd", "function.py")  # A hook and its cause.
CHECKPOINT = _TORCH + os.path.join("utils", "checkpoint.py")


class Site(NamedTuple):
    frame: FrameSummary | None
    in_optimizer: bool = False
    calls_rrelu: bool = False


_UNKNOWN = Site(None)
_sites: list[Site] = []
_lock = threading.RLock()


def stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=4096)
def _classify(filename: str) -> tuple[bool, bool]:
    """Whether a file is the user's, and whether it is one of torch's optimizers."""
    generated = filename.startswith(("<frozen", "<eval_with_key")) or "torchinductor" in filename
    standard = filename.startswith(_STANDARD) and "-packages" not in filename
    is_users = not (generated or standard or filename.startswith((_TORCH, _OURS)))
    return is_users, filename.startswith(_OPTIMIZERS)


def here() -> int:
    """The number of the innermost line that is neither torch's nor ours, or -1."""
    frame = sys._getframe().f_back
    in_optimizer = calls_rrelu = False
    while frame:
        code = frame.f_code
        is_users, is_optimizer = _classify(code.co_filename)
        in_optimizer = in_optimizer or is_optimizer
        calls_rrelu = calls_rrelu or "rrelu_" in code.co_names
        if is_users:
            return _number(
                code.co_filename, frame.f_lineno, code.co_name, in_optimizer, calls_rrelu
            )
        frame = frame.f_back
    return -1


@functools.cache
def _number(filename: str, line: int, function: str, *traits: bool) -> int:
    with _lock:
        _sites.append(Site(FrameSummary(filename, line, function, lookup_line=False), *traits))
        return len(_sites) - 1


def site(number: int) -> Site:
    return _sites[number] if number >= 0 else _UNKNOWN


@internals.never_compiled
def locate_writer(version_moved: bool) -> tuple[int, bool, bool, bool]:
    """The fields of ``Writer`` in csrc/guard/barrier.h."""
    caller = sys._getframe().f_back
    return (
        here(),
        caller is not None and caller.f_code is torch.nn.functional.batch_norm.__code__,
        version_moved and any(f.f_code.co_filename.startswith(_EARLY_BUMPERS) for f in stack()),
        torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing(),
    )


def called_by_checkpoint() -> bool:
    """Whether the running hook is handling an input of a checkpointed function."""
    callers = (frame.f_code.co_filename for frame in stack())
    return next((name for name in callers if not name.startswith(_BETWEEN)), "") == CHECKPOINT
