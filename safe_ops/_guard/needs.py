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


def hooks_for(engine: Engine, cures: bool) -> list[hooks.Hook]:
    stack = hooks.SAVED_TENSOR_HOOKS, hooks.HOOK_STACK_FUNCTIONS
    own = engine.hooks_for_guards(functools.partial(recomputation.judge, engine))
    common = [*stack, *own, *new_readers.install(engine), *identities.install()]
    curing = [split_outputs.install(engine.override_split), module_hooks.install()] if cures else []
    return common + curing
