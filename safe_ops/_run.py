"""``python -m safe_ops run``: runs a script as Python would, under the patch or a guard."""

import os
import runpy
import sys
import traceback
from collections.abc import Sequence

from ._guard import InplaceError, diagnose, protect
from ._patch.patching import patch


def _hide_launcher(error: BaseException) -> BaseException:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    return error.with_traceback(trace)


def run(
    target: str, arguments: Sequence[str], *, is_module: bool, patched: bool, guard: str | None
) -> int:
    """Return the exit code, unless the script raises ``SystemExit`` with one of its own."""
    sys.argv[:] = [target, *arguments]
    if not is_module and not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(target))
    if patched:
        patch()
    if guard:  # For the life of the process, so whatever the script leaves open is fine.
        (protect() if guard == "protect" else diagnose()).start()
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
    except InplaceError as error:  # It names the user's lines; the traceback is torch's.
        traceback.print_exception(type(error), error, None)
    except Exception as error:
        sys.excepthook(type(error), error, _hide_launcher(error).__traceback__)
    else:
        return 0
    return 1
