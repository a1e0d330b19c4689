"""What a guard does around a custom Function's forward and backward."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from .. import _torch as internals
from .._autograd.functions import Follower
from .._saved import callers
from .._saved.engine import DREW
from . import observation, undeclared
from .cures import function_outputs

# Given the ctx, its backward and the gradients, runs that backward.
Around = Callable[[Any, Callable[..., Any], tuple[Any, ...]], Any]


class _Thread(threading.local):
    for_hooks: Callable[[Tensor], Tensor] | None = None


_thread = _Thread()


class GuardedForward(Follower):
    def __init__(self, ctx: Any, policy: Any) -> None:
        super().__init__(ctx)
        self._policy, self._function = policy, internals.function_of(ctx)
        self._check_inputs: Callable[[], None] = lambda: None

    @internals.never_compiled
    def run(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        ctx, policy = self.ctx, self._policy
        if internals.is_hook_function(self._function):
            outputs = forward(*args, **kwargs)
            replace = _thread.for_hooks or functools.partial(
                policy.note_forbidden, kind="hooked_output"
            )
            return tuple(replace(t) if t.requires_grad else t for t in outputs)
        with internals.without_torch_function():
            given = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
            inputs = {id(t): (t, internals.holders_of(t)) for t in given}
            self._check_inputs = undeclared.watch_inputs(
                ctx, policy, (t for t, _ in inputs.values())
            )
        draws = policy.engine.count_draws()
        with policy.in_forward(ctx):
            outputs = forward(*args, **kwargs)
        if draws != policy.engine.count_draws():
            vars(ctx)[DREW] = policy.engine.follow_recomputation(ctx, policy.copies)
        # A reentrant checkpoint's first run had no node here, and so no copy.
        is_rerun = internals.running_backward() >= 0 and not callers.is_in_foreign_unpack()
        if policy.cures and not is_rerun and not internals.in_dual_level():
            outputs = function_outputs.writable(ctx, policy, outputs, list(inputs.values()))
        return outputs

    def finish(self) -> None:
        self._check_inputs()
        function = self._function
        # module_hooks.py and recomputation.py see to these two.
        if not (internals.is_hook_function(function) or internals.is_checkpoint_function(function)):
            with internals.without_torch_function():
                kept = vars(self.ctx).values(), self.ctx.to_save
                reader = observation.Observed(self._policy.engine, *kept)
            surround_backward(self.ctx, lambda _, backward, grads: reader.run(backward, *grads))
        self._policy.after_forward(self.ctx)


@contextlib.contextmanager
def giving_hooks(replace: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Have the Function that sets up backward hooks return these, instead of its inputs."""
    _thread.for_hooks = replace
    try:
        yield
    finally:
        _thread.for_hooks = None


def surround_backward(ctx: Any, around: Around) -> None:
    """Have this one node's backward run through around, outside any that came earlier."""
    reference = weakref.ref(ctx)  # The ctx holds the wrapper.

    def wrap(name: str) -> Callable[..., Any]:
        earlier = vars(ctx).get(name)

        def backward(*grads: Any) -> Any:
            node: Any = reference()
            return around(
                node, earlier or functools.partial(getattr(type(node), name), node), grads
            )

        return backward

    vars(ctx).update({name: wrap(name) for name in internals.backward_entries(ctx)})
