"""Brings each new reader to the guard that is in force. See ``reader_hooks.Guards``."""

from collections.abc import Callable
from typing import Any

from .. import _torch as internals
from .._autograd import reader_hooks
from .._saved import stack
from .._saved.engine import BEGAN, ENGINE, Engine
from .._torch import hooks
from . import active, observation
from .functions import GuardedForward


class _Guards:
    def __init__(self) -> None:
        self.engines: set[Engine] = set()  # Those that a guard has used.

    def follower(self, ctx: Any) -> GuardedForward | None:
        if (policy := active.policy()) is None:
            return None
        vars(ctx).update({ENGINE: policy.engine, BEGAN: policy.engine.now()})
        return GuardedForward(ctx, policy)

    def observed(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        policy = active.policy()
        return observation.Observed(policy.engine).wrap(hook) if policy else hook

    def note_reader(self) -> None:
        # What a backward makes, as by recomputing, it also uses up.
        if internals.running_backward() < 0 and not (stack.keeper() or internals.in_tracing_mode()):
            for engine in list(self.engines):
                observation.note_unobserved(engine)


_guards = _Guards()


def install(engine: Engine) -> list[hooks.Hook]:
    _guards.engines.add(engine)
    return reader_hooks.install_for(_guards)
