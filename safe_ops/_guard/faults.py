"""The distinct faults that one ``diagnose()`` has met."""

import re
from dataclasses import dataclass

from .. import _torch_internals as internals
from .errors import InplaceError


@dataclass
class _Fault:
    error: InplaceError
    count: int = 0
    backward: int = -1  # One write may spoil many tensors. It counts once for each backward.


class Faults:
    def __init__(self) -> None:
        self._found: dict[tuple[str, str], _Fault] = {}

    def add(self, error: InplaceError) -> None:
        # A fault is its kind and the first line that its message names.
        place = re.search(r" at (.*:\d+.*)", str(error))
        fault = self._found.setdefault((error.kind, place[1] if place else ""), _Fault(error))
        backward = internals.running_backward()
        is_counted = fault.count and (fault.error is error or fault.backward == backward >= 0)
        fault.count, fault.backward = fault.count + (not is_counted), backward

    def errors(self) -> list[InplaceError]:
        return [fault.error for fault in self._found.values()]

    def summary(self) -> str:
        total = len(self._found)
        parts = [
            f"Fault {number}, met {fault.count} time{'s' * (fault.count > 1)}: {fault.error}"
            for number, fault in enumerate(self._found.values(), 1)
        ]
        return "\n\n".join(
            [f"safe_ops: diagnose() found {total} fault{'s' * (total != 1)}.", *parts]
        )
