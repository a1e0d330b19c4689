"""The hooks of ``recompute()`` on the plain engine. csrc/saved/recompute.cpp is their twin."""

import threading
from typing import Any

from torch import Tensor

from ... import _torch as internals
from ..._autograd.stand_ins import Checked
from ..._torch import Hooks, hooks
from .contents import RecordingMode
from .dropped import Dropped


class Recorder(threading.local):
    def __init__(self) -> None:
        self._mode, self._blocks = RecordingMode(), 0

    def start(self) -> None:
        self._blocks += 1
        if self._blocks == 1:
            hooks.DISPATCH_MODE.install(self._mode)

    def stop(self) -> None:
        self._blocks -= 1
        if not self._blocks:
            internals.leave_dispatch_mode(self._mode)
            with internals.outside_dispatch_modes():
                self._mode.forget_all()

    def hooks_over(self, inner: Hooks | None) -> Hooks:
        def pack(tensor: Tensor) -> Any:
            with internals.without_torch_function(), internals.outside_dispatch_modes(tensor):
                is_forward = internals.running_backward() < 0
                dropped = is_forward and Dropped.attempt(self._mode.find(tensor), tensor)
                kept = dropped or (None if inner else Checked(tensor))
            return kept or inner[0](tensor)  # type: ignore[index]

        def unpack(packed: Any) -> Tensor:
            if inner and not isinstance(packed, Dropped):
                return inner[1](packed)
            with internals.without_torch_function():
                if isinstance(packed, Dropped) and not inner:  # A guard sees to its other readers.
                    packed.check()
                return packed()

        return internals.never_compiled(pack), internals.never_compiled(unpack)

    def owns(self, packed: Any) -> bool:
        return type(packed) in (Checked, Dropped)

    def hold(self, tensor: Tensor) -> None:
        """This engine hears no write through a pointer, so the caller makes a copy."""
