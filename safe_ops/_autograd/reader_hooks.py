"""Hears of each reader as it appears. See Note [Unchecked readers] in readers.py."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import _torch as internals
from .._build import first_use
from .._torch import hooks
from . import functions, readers
from .readers import Reader
from .tensors import all_tensors_in

Hook = Callable[..., Any]


class Guards(Protocol):
    """What the guards add, once one has been used."""

    def follower(self, ctx: Any) -> "Forward | None":
        """Stands around a Function's forward if a guard is in force."""

    def observed(self, hook: Hook) -> Hook:
        """What to register on a tensor in the place of this hook."""

    def note_reader(self) -> None:
        """A reader has appeared, inside a guard or not."""


_guards: Guards | None = None
_unpack_wrappers: frozenset[Callable[[Hook], Hook]] = frozenset()


def note(reader: Reader) -> None:
    if first_use.is_running():  # Our own checks have none of the program's tensors.
        return
    readers.note(reader)
    if _guards and reader is not Reader.COMPILED:  # A guard sees all that a compiled graph saves.
        _guards.note_reader()


def _enter(enter: Callable[[Any], None], block: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        return enter(block)
    unpack = block.unpack_hook
    try:  # A compiler inlines hooks that are graphs, so only a function is wrapped.
        for wrap in _unpack_wrappers if inspect.isfunction(unpack) else ():
            block.unpack_hook = wrap(block.unpack_hook)
        enter(block)
    finally:
        block.unpack_hook = unpack
    note(Reader.BLOCK)


def _exit(leave: Callable[..., None], block: Any, *exception: Any) -> None:
    leave(block, *exception)
    if not torch.compiler.is_dynamo_compiling():
        note(Reader.BLOCK)  # It may have read what was made inside it.


def _register(register: Callable[..., Any], tensor: Tensor, hook: Hook) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return register(tensor, hook)
    handle = register(tensor, _guards.observed(hook) if _guards else hook)
    note(Reader.HOOK)
    return handle


def _kept_by(ctx: Any) -> list[Tensor] | None:
    """The tensors among a ctx's attributes, or None if its backward could reach others too."""
    closed_over = []
    backward = inspect.unwrap(internals.function_of(ctx).backward)  # type: ignore[attr-defined]
    for cell in getattr(backward, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # The variable has no value now.
            closed_over.append(cell.cell_contents)
    if all_tensors_in([value for value in closed_over if not isinstance(value, type)]) != []:
        return None
    return all_tensors_in([v for name, v in vars(ctx).items() if not name.startswith("safe_ops_")])


class Forward(functions.Follower):
    """Looks at what a custom Function's forward has left in its ctx."""

    def finish(self) -> None:
        if internals.is_hook_function(internals.function_of(self.ctx)):
            note(Reader.HOOK)  # A module's backward hooks are put on this node.
        elif (tensors := _kept_by(self.ctx)) is None:
            self.keep_unknown()
        elif tensors:
            self.keep(tensors)

    def keep(self, tensors: list[Tensor]) -> None:
        readers.note_kept(self.ctx, tensors, self.inputs)
        if _guards and not first_use.is_running():
            _guards.note_reader()

    def keep_unknown(self) -> None:
        note(Reader.FUNCTION)


@internals.never_compiled
def _on_new_context(ctx: Any, *_: Any) -> None:
    if not torch.is_grad_enabled():
        return
    follower = _guards and _guards.follower(ctx)
    if functions.is_ours(ctx):
        return
    if internals.is_compiled_node(ctx):
        return note(Reader.COMPILED)
    is_traced = not follower and (internals.in_tracing_mode() or internals.is_transforming())
    if is_traced or not functions.follow(follower or Forward(ctx)):
        note(Reader.FUNCTION)


@functools.cache
def install() -> list[hooks.Hook]:
    hooks.HOOK_BLOCKS.install(_enter, _exit)
    hooks.TENSOR_HOOKS.install(_register)
    hooks.FUNCTION_CONTEXTS.install(_on_new_context)
    return [hooks.TENSOR_HOOKS, hooks.FUNCTION_CONTEXTS, hooks.FUNCTION_METHODS]


def install_for(guards: Guards) -> list[hooks.Hook]:
    global _guards
    _guards = guards
    return install()


def wrap_unpack_hooks(wrap: Callable[[Hook], Hook], wanted: bool) -> None:
    """Start or stop passing the unpack hook of each block that is entered through this."""
    global _unpack_wrappers
    install()
    _unpack_wrappers = _unpack_wrappers | {wrap} if wanted else _unpack_wrappers - {wrap}
