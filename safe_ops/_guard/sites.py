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

from .. import _private

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_OPTIMIZERS = _TORCH + "optim" + os.sep
_EARLY_BUMPERS = tuple(
    _TORCH + os.path.normpath(path) for path in _private.EARLY_BUMPERS
)
CHECKPOINT = _TORCH + os.path.join("utils", "checkpoint.py")


class Site(NamedTuple):
    frame: FrameSummary | None
    in_optimizer: bool = False
    calls_rrelu: bool = False


_UNKNOWN = Site(None)
_sites: list[Site] = []
_numbers: dict[tuple[str, int, bool, bool], int] = {}
_lock = threading.RLock()


def stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=4096)
def _is_users(filename: str) -> bool:
    generated = (
        filename.startswith(("<frozen", "<eval_with_key"))
        or "torchinductor" in filename
    )
    standard = filename.startswith(_STANDARD) and "-packages" not in filename
    return not (generated or standard or filename.startswith((_TORCH, _OURS)))


def here() -> int:
    """The number of the innermost line that is neither torch's nor ours, or -1."""
    in_optimizer = calls_rrelu = False
    for frame in stack():
        filename = frame.f_code.co_filename
        in_optimizer = in_optimizer or filename.startswith(_OPTIMIZERS)
        calls_rrelu = calls_rrelu or "rrelu_" in frame.f_code.co_names
        if not _is_users(filename):
            continue
        key = filename, frame.f_lineno, in_optimizer, calls_rrelu
        with _lock:
            if key not in _numbers:
                summary = FrameSummary(
                    *key[:2], frame.f_code.co_name, lookup_line=False
                )
                _sites.append(Site(summary, *key[2:]))
                _numbers[key] = len(_sites) - 1
            return _numbers[key]
    return -1


def site(number: int) -> Site:
    return _sites[number] if number >= 0 else _UNKNOWN


@_private.never_compiled
def locate_writer() -> tuple[int, bool, bool, bool]:
    """The fields of ``Writer`` in csrc/guard/barrier.h."""
    codes = [frame.f_code for frame in stack()][1:]
    return (
        here(),
        any(
            c.co_name == "batch_norm" and c.co_filename.startswith(_TORCH)
            for c in codes[:4]
        ),
        any(c.co_filename.startswith(_EARLY_BUMPERS) for c in codes),
        torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing(),
    )


def called_by_checkpoint() -> bool:
    """Whether the running hook is handling an input of a checkpointed function."""
    callers = (frame.f_code.co_filename for frame in stack())
    return (
        next((name for name in callers if not name.startswith(_OURS)), "") == CHECKPOINT
    )
