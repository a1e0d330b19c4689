"""Starts the chosen features in one process of a script, and on each of its threads."""

import atexit
import contextlib
import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple

from .._guard import InplaceError, diagnose, protect
from .._guard.errors import STOCKS_WORDS
from .._guard.explain.stock_errors import kind_of
from .._memory.recompute import recompute, recorder
from .._patch.patching import patch
from .._saved import blocks

VARIABLE = "SAFE_OPS_RUN"  # startup/sitecustomize.py reads it too.
_HINT = "safe_ops: for the line at fault and its cure, use `python -m safe_ops run --diagnose`."


class Options(NamedTuple):
    patch: bool
    recompute: bool
    guard: str | None
    keep_going: bool
    fault_folder: str = ""  # Each process lists its faults in a file there, for the launcher.


def _print_saving(scope: Any) -> None:
    """A process that has saved nothing for backward, such as a launcher, has nothing to say."""
    if scope.dropped_bytes or ((chosen := recorder()) and chosen.tally()[1]):
        line = f"safe_ops: recompute() dropped {scope.dropped_bytes / 1e6:,.1f} MB in all."
        hint = " It saves nothing inside checkpointed layers." * (not scope.dropped_bytes)
        print(line + hint, file=sys.stderr)


class Features:
    def __init__(self, options: str) -> None:
        self._options = chosen = Options(**json.loads(options))
        self._scopes: list[blocks.Scope] = [recompute()] if chosen.recompute else []
        for scope in self._scopes:
            atexit.register(_print_saving, scope)
        self._diagnoser = None
        self._logged: set[str] = set()
        if chosen.patch:
            patch()
        if chosen.guard == "protect":
            self._scopes.append(protect())
        if chosen.guard == "diagnose":
            self._diagnoser = diagnose(keep_going=chosen.keep_going)
            self._diagnoser.send_faults_to(self._log)
            self._scopes.append(self._diagnoser)
        sys.excepthook = self._showing_faults(sys.excepthook)

    def start(self) -> None:
        """Cover the calling thread."""
        for scope in self._scopes:
            scope.start()

    def stop(self, error: BaseException | None) -> None:
        """The calling thread is ending, perhaps with an error."""
        try:
            if explained := error and self._diagnoser and self._diagnoser.explain(error):
                raise explained from error
        finally:
            blocks.stop_all()

    def _log(self, key: str, error: InplaceError) -> None:
        """A forked worker runs no exit handler, so each fault is written as it is met."""
        line = json.dumps([time.time(), key, "" if key in self._logged else str(error)])
        self._logged.add(key)
        log = Path(self._options.fault_folder, str(os.getpid()))
        # The launcher takes the folder away once the script's first process has ended.
        with contextlib.suppress(FileNotFoundError), log.open("a", encoding="utf-8") as file:
            file.write(f"{line}\n")

    def _showing_faults(self, hook: Callable[..., object]) -> Callable[..., None]:
        def show(kind: type, error: BaseException, trace: TracebackType | None) -> None:
            fault = (self._diagnoser and self._diagnoser.explain(error)) or error
            if not self._diagnoser or not isinstance(fault, InplaceError):
                hook(kind, error, trace)
                if not self._diagnoser and (STOCKS_WORDS in str(error) or kind_of(error)):
                    print(_HINT, file=sys.stderr)
            elif self._options.keep_going:  # The list of faults follows, and this one may be on it.
                traceback.print_exception(type(fault), fault, trace, chain=False)
            else:  # It names the user's lines. The trace is torch's.
                traceback.print_exception(type(fault), fault, None, chain=False)

        return show
