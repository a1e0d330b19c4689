"""Brings each new reader to the guard that is in force. See ``reader_hooks.Guards``."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .. import _torch as internals
from .._autograd import functions, graph, reader_hooks
from .._build import first_use
from .._saved import stack
from .._saved.engine import BEGAN, ENGINE, Engine
from .._torch import hooks
from . import active, observation
from .functions import GuardedForward


class _Guards:
    def __init__(self) -> None:
        self.engines: set[Engine] = set()  # Those that a guard has used.

    def observed(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        policy = active.policy()
        return observation.Observed(policy.engine).wrap(hook) if policy else hook

    def note_reader(self) -> None:
        if first_use.is_running():  # Our own checks have none of the program's tensors.
            return
        # What a backward makes, as by recomputing, it also uses up.
        if internals.running_backward() < 0 and not (stack.keeper() or internals.in_tracing_mode()):
            for engine in list(self.engines):
                observation.note_unobserved(engine)

    @contextlib.contextmanager
    def observing(self, roots: Sequence[Any]) -> Iterator[None]:
        engines = [engine for engine in list(self.engines) if engine.has_records()]
        with contextlib.ExitStack() as undo:
            if engines and not internals.in_tracing_mode():
                for table in graph.python_code_under(roots).tables:
                    observation.observe_hooks(engines, table, undo)
            yield


_guards = _Guards()


@internals.never_compiled
def _on_new_context(ctx: Any, *_: Any) -> None:
    if not torch.is_grad_enabled():
        return
    if policy := active.policy():
        vars(ctx).update({ENGINE: policy.engine, BEGAN: policy.engine.now()})
    # A guard sees all that our own Functions and a compiled graph read, since they save it.
    is_checked = functions.is_ours(ctx) or internals.is_compiled_node(ctx)
    if not is_checked and not (policy and functions.follow(GuardedForward(ctx, policy))):
        _guards.note_reader()


@functools.cache
def install(engine: Engine) -> list[hooks.Hook]:
    _guards.engines.add(engine)
    hooks.FUNCTION_CONTEXTS.install(_on_new_context)
    return [*reader_hooks.install_for(_guards), hooks.FUNCTION_CONTEXTS, hooks.FUNCTION_METHODS]
