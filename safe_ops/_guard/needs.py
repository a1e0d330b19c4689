"""The hooks that the guards need, and the guards that those hooks are probed under."""

import functools
from collections.abc import Callable

from .._saved import identities
from .._saved.engine import Engine
from .._torch import hooks
from .._torch.probes import Trial
from . import new_readers, recomputation
from .cures import module_hooks, split_outputs
from .guard import Guard, Policy


def trial(name: str, make_policy: Callable[[], Policy], engine: Engine) -> Trial:
    """A guard on this engine, for the probes to run under."""

    def block() -> Guard:
        policy = make_policy()
        policy.use(engine)
        return Guard(name, policy)

    return Trial(block, run_node=engine.run_node)


def common_hooks(engine: Engine) -> list[hooks.Hook]:
    stack = hooks.SAVED_TENSOR_HOOKS, hooks.HOOK_STACK_FUNCTIONS
    own = engine.hooks_for_guards(functools.partial(recomputation.judge, engine))
    return [*stack, *own, *new_readers.install(engine), *identities.install()]


def curing_hooks(engine: Engine) -> list[hooks.Hook]:
    return [split_outputs.install(engine.override_split), module_hooks.install()]
