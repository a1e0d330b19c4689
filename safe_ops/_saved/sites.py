"""Finds the user's line on the stack. The native engine knows a site by its number."""

import enum
import functools
import itertools
import os
import sys
import sysconfig
from collections.abc import Callable
from traceback import FrameSummary, walk_tb
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple

import torch
import typing_extensions

from .. import _torch as internals
from .._autograd.graph import engine_call, frames

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INNER_PATHS = _TORCH, _OURS, typing_extensions.__file__  # That wraps torch's deprecated functions.
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_OPTIMIZERS = _TORCH + "optim" + os.sep


class Site(NamedTuple):
    frame: FrameSummary | None  # The user's own line, or failing that a library's.
    library: FrameSummary | None = None  # The innermost line of a library that it called.
    in_optimizer: bool = False
    # A pointer that a forward asks for, as cuDNN's RNN does for each weight, is to be read.
    is_in_forward: bool = False
    is_in_backward: bool = False


class Writer(NamedTuple):
    """As in csrc/saved/writer.h."""

    site: int
    bumps_first: bool
    is_capturing: bool


class _Owner(enum.Enum):
    INNER = "torch's, Python's or ours"
    OPTIMIZER = "one of torch's optimizers"
    LIBRARY = "any other installed package"
    USER = "the user's"


Place = tuple[CodeType, int] | None
_UNKNOWN = Site(None)
_sites: dict[int, Site] = {}
_numbers = itertools.count()
write_listeners: set[Callable[[int], None]] = set()


def hook_caller() -> CodeType | None:
    """The code that caused the running hook, or None on one of the engine's threads."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return frame.f_code if frame else None


@functools.lru_cache(maxsize=4096)
def _owner_of(filename: str) -> _Owner:
    generated = filename.startswith(("<frozen", "<eval_with_key")) or "torchinductor" in filename
    if filename.startswith(_OPTIMIZERS):
        return _Owner.OPTIMIZER
    if generated or filename.startswith(_INNER_PATHS):
        return _Owner.INNER
    if "-packages" in filename:
        return _Owner.LIBRARY
    return _Owner.INNER if filename.startswith(_STANDARD) else _Owner.USER


def is_users(frame: FrameType) -> bool:
    return _owner_of(frame.f_code.co_filename) is _Owner.USER


def is_outside_torch(frame: FrameType) -> bool:
    return _owner_of(frame.f_code.co_filename) in (_Owner.USER, _Owner.LIBRARY)


def here(frame: FrameType | None = None) -> int:
    """The number of the running line, or of the one that this frame serves. -1 if there is none."""
    start, frame = frame, frame or sys._getframe().f_back
    library: Place = None
    in_optimizer = is_in_forward = False
    module_call = internals.module_call_code()
    while frame and (owner := _owner_of((code := frame.f_code).co_filename)) is not _Owner.USER:
        if library is None:
            library = (code, frame.f_lineno) if owner is _Owner.LIBRARY else None
            in_optimizer = in_optimizer or owner is _Owner.OPTIMIZER
            is_in_forward = is_in_forward or code is module_call
        frame = frame.f_back
    is_in_backward = internals.running_backward() >= 0
    if not (frame or library or start) and is_in_backward and (call := engine_call()):
        return here(call)
    user = (frame.f_code, frame.f_lineno) if frame else None
    return number_of(library, user, in_optimizer, is_in_forward, is_in_backward)


def raised_at(trace: TracebackType | None) -> int:
    """The site from which an exception came."""
    outer = [(frame.f_code, line) for frame, line in walk_tb(trace) if is_outside_torch(frame)]
    users = [place for place in outer if _owner_of(place[0].co_filename) is _Owner.USER]
    return number_of(outer[-1] if outer else None, users[-1] if users else None)


def number_of(library: Place, user: Place, *traits: bool) -> int:
    named = (p and (p[0].co_filename, p[1], p[0].co_name) for p in (user, library))
    return _number(*named, *traits) if user or library else -1


@functools.cache
def _number(user: Any, library: Any, *traits: bool) -> int:
    lines = [FrameSummary(*p, lookup_line=False) for p in dict.fromkeys((user, library)) if p]
    number = next(_numbers)
    _sites[number] = Site(lines[0], lines[1] if len(lines) > 1 else None, *traits)
    return number


def site(number: int) -> Site:
    return _sites.get(number, _UNKNOWN)


def of_write() -> int:
    """The running line, for an engine that has heard of a write."""
    number = here()
    for listener in write_listeners:
        listener(number)
    return number


@internals.never_compiled
def locate_writer() -> Writer:
    runner = internals.compiled_graph_globals()
    return Writer(
        of_write(),
        runner is not None and any(frame.f_globals is runner for frame in frames()),
        torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing(),
    )
