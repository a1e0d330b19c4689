"""The distinct faults that one ``diagnose()`` has met."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ... import _torch as internals
from ..errors import InplaceError


@dataclass
class _Fault:
    error: InplaceError
    count: int = 0
    backward: int = -1  # One write may spoil many tensors. It counts once for each backward.


class Faults:
    def __init__(self) -> None:
        self._found: dict[str, _Fault] = {}
        self.met: weakref.WeakSet[InplaceError] = weakref.WeakSet()
        self.listener: Callable[[str, InplaceError], None] | None = None  # Hears each count.

    def add(self, error: InplaceError, ends_run: bool = False) -> None:
        if error in self.met:
            return
        self.met.add(error)
        # One write may show as faults of several kinds. One that ends the run is listed apart.
        key = (error.fault_line or error.kind) + error.kind * ends_run
        fault = self._found.setdefault(key, _Fault(error))
        backward = internals.running_backward()
        is_counted = fault.backward == backward >= 0
        fault.count, fault.backward = fault.count + (not is_counted), backward
        if self.listener and not is_counted:
            self.listener(key, error)

    def errors(self) -> list[InplaceError]:
        return [fault.error for fault in self._found.copy().values()]

    def summary(self) -> str:
        faults = self._found.copy().values()
        return summary_of([(str(fault.error), fault.count) for fault in faults])


def summary_of(faults: Sequence[tuple[str, int]]) -> str:
    """Given each fault's message and count."""
    parts = [
        f"Fault {number}, met {count} time{'s' * (count > 1)}: {message}"
        for number, (message, count) in enumerate(faults, 1)
    ]
    heading = f"safe_ops: diagnose() found {len(faults)} fault{'s' * (len(faults) != 1)}."
    return "\n\n".join([heading, *parts])
