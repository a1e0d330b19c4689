"""What spans the features: running a script under them, and ``reset()``."""

import contextlib
import os
import runpy
import sys
import traceback
from collections.abc import Sequence

from ._guard import InplaceError, diagnose, protect
from ._memory.recompute import recompute
from ._patch.patching import patch, unpatch
from ._saved import blocks


def _hide_launcher(error: BaseException) -> BaseException:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    return error.with_traceback(trace)


def _execute(target: str, is_module: bool) -> None:
    if is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")


def run(
    target: str,
    arguments: Sequence[str],
    *,
    is_module: bool,
    patched: bool,
    recomputes: bool,
    guard: str | None,
    keep_going: bool,
) -> int:
    """Return the exit code, unless the script raises ``SystemExit`` with one of its own."""
    sys.argv[:] = [target, *arguments]
    if not is_module and not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(target))
    if patched:
        patch()
    if recomputes:
        recompute().start()
    if guard == "protect":  # For the life of the process, so its exit handlers are covered.
        protect().start()
    diagnosis = diagnose(keep_going=keep_going)
    try:
        with diagnosis if guard == "diagnose" else contextlib.nullcontext():
            _execute(target, is_module)
    except SystemExit as stop:
        if stop.code or not (keep_going and diagnosis.faults):
            raise
    except InplaceError as error:  # It names the user's lines; the traceback is torch's.
        if not keep_going:
            traceback.print_exception(type(error), error, None, chain=False)
    except Exception as error:
        sys.excepthook(type(error), error, _hide_launcher(error).__traceback__)
    else:
        return int(keep_going and bool(diagnosis.faults))
    return 1


def reset() -> None:
    """Stop every guard and ``recompute()`` that this thread has started, and undo the patch.

    It is for a notebook, in which a cell that calls ``start()`` has been run twice.

    >>> guard = protect().start()
    >>> reset()
    """
    blocks.stop_all()
    unpatch()
