"""Finds the user's line on the stack. The watcher knows a site by its number."""

import functools
import itertools
import os
import sys
import sysconfig
from collections.abc import Iterator
from traceback import FrameSummary
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from .. import _torch_internals as internals

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_OPTIMIZERS = _TORCH + "optim" + os.sep


class Site(NamedTuple):
    frame: FrameSummary | None
    in_optimizer: bool = False
    # A pointer that a forward asks for, as cuDNN's RNN does for each weight, is to be read.
    is_in_forward: bool = False


class Writer(NamedTuple):
    """As in csrc/saved/writer.h."""

    site: int
    bumps_first: bool
    is_capturing: bool


_UNKNOWN = Site(None)
_sites: dict[int, Site] = {}
_numbers = itertools.count()


def stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def hook_caller() -> CodeType | None:
    """The code that caused the running hook, or None on one of the engine's threads."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return frame.f_code if frame else None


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
    in_optimizer = is_in_forward = False
    module_call = internals.module_call_code()
    while frame:
        code = frame.f_code
        is_users, is_optimizer = _classify(code.co_filename)
        in_optimizer = in_optimizer or is_optimizer
        is_in_forward = is_in_forward or code is module_call
        if is_users:
            return _number(
                code.co_filename, frame.f_lineno, code.co_name, in_optimizer, is_in_forward
            )
        frame = frame.f_back
    return -1


@functools.cache
def _number(filename: str, line: int, function: str, *traits: bool) -> int:
    number = next(_numbers)
    _sites[number] = Site(FrameSummary(filename, line, function, lookup_line=False), *traits)
    return number


def site(number: int) -> Site:
    return _sites.get(number, _UNKNOWN)


@internals.never_compiled
def locate_writer() -> Writer:
    runner = internals.compiled_graph_globals()
    return Writer(
        here(),
        runner is not None and any(frame.f_globals is runner for frame in stack()),
        torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing(),
    )
