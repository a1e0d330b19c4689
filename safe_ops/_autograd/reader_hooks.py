"""The hooks into torch behind Note [Unchecked readers] in readers.py."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import _torch as internals
from .._build import first_use
from .._torch import hooks
from . import graph, readers

Hook = Callable[..., Any]


class Guards(Protocol):
    """What the guards add, once one has been used."""

    def observed(self, hook: Hook) -> Hook:
        """What to register on a tensor in the place of this hook."""

    def note_reader(self) -> None:
        """A block of hooks or a hook on a tensor has appeared, inside a guard or not."""

    def observing(self, roots: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
        """Stands around a backward."""


_guards: Guards | None = None
_unpack_wrappers: frozenset[Callable[[Hook], Hook]] = frozenset()


def _note_block() -> None:
    if not first_use.is_running():  # Our own checks have none of the program's tensors.
        readers.note_block()
        if _guards:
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
    _note_block()


def _exit(leave: Callable[..., None], block: Any, *exception: Any) -> None:
    leave(block, *exception)
    if not torch.compiler.is_dynamo_compiling():
        _note_block()  # It may have read what was made inside it.


def _register(register: Callable[..., Any], tensor: Tensor, hook: Hook) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return register(tensor, hook)
    handle = register(tensor, _guards.observed(hook) if _guards else hook)
    graph.note_hooks(tensor, handle.hooks_dict_ref)
    if internals.in_tracing_mode():  # A trace does not show which tensors the hook holds.
        readers.note_block()
    if _guards:
        _guards.note_reader()
    return handle


def _run_backward(run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
    observing = _guards.observing(roots) if _guards else contextlib.nullcontext()
    with readers.backward_from(roots), observing:
        return run(roots, *args, **kwargs)


@functools.cache
def install() -> None:
    hooks.HOOK_BLOCKS.install(_enter, _exit)
    hooks.TENSOR_HOOKS.install(_register)
    hooks.BACKWARD_CALLS.install(_run_backward)


def install_for(guards: Guards) -> list[hooks.Hook]:
    global _guards
    _guards = guards
    install()
    return [hooks.TENSOR_HOOKS, hooks.BACKWARD_CALLS]


def wrap_unpack_hooks(wrap: Callable[[Hook], Hook], wanted: bool) -> None:
    """Start or stop passing the unpack hook of each block that is entered through this."""
    global _unpack_wrappers
    install()
    _unpack_wrappers = _unpack_wrappers | {wrap} if wanted else _unpack_wrappers - {wrap}
