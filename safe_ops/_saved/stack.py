"""The stack of saved-tensor hooks, as the guards share it with everybody else.

Only the innermost hooks run. So where a guard and foreign hooks, such as checkpoint's,
meet in either order, one pair is pushed that runs both. Either may end first: its pair is
then taken out from under the others, and those are put together again. recompute() stands in
front of a guard, and leaves everything to foreign hooks.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from .. import _torch as internals
from .._autograd.owners import owner_of, set_owner
from .._autograd.readers import Overwrite
from .._torch import Hooks
from .._torch.hooks import HOOK_STACK_FUNCTIONS, SAVED_TENSOR_HOOKS


class Keeper(Protocol):
    """What a guard does with saved tensors. Graphs hold it, so it outlives the block."""

    def hooks(self) -> Hooks:
        """A new pair of hooks that keep each tensor themselves."""

    def with_fast_path(self, pack: Any, unpack: Any) -> Hooks:
        """That pair, or built-in functions that call it only where they must."""

    def hooks_over(self, foreign: Hooks) -> tuple[Hooks, Callable[[], None]]:
        """A new pair that leaves the keeping to foreign hooks, and a call for when it ends."""

    def allow_overwrite(self, packed: Any, has_foreign: bool) -> bool:
        """One of our in-place ops is about to overwrite this. Say whether it may."""

    def on_overwrite(self, overwrite: Overwrite) -> None:
        """A tensor that only stock's op would have saved is overwritten, and may have a reader."""


class Dropper(Protocol):
    """What recompute() does with saved tensors. It has the first choice of each."""

    def hooks_over(self, inner: Hooks | None) -> Hooks:
        """A new pair that leaves what it cannot rebuild to a guard's pair, if there is one."""

    def owns(self, packed: Any) -> bool:
        """Whether it packed this itself. If so, that has an ``allow_overwrite()`` of its own."""

    def hold(self, tensor: Any) -> Any:
        """Keep its values with no copy and no check, or give None if that cannot be done.

        ``take(is_last)`` of the result gives them in memory that the caller may overwrite.
        """


@dataclass(slots=True, eq=False)
class Block:
    """One start() of a guard, or of recompute()."""

    keeper: Keeper | None = None
    dropper: Dropper | None = None
    unpack: Any = None  # Of its pair, while that is a plain one.


@dataclass(slots=True)
class _Entry:
    """One pair of ours on the stack. It is the ``Owner`` that the ops ask."""

    pushed: Block | Hooks
    keeper: Keeper | None
    dropper: Dropper | None
    foreign: Hooks | None
    on_end: Callable[[], None] | None

    def checks_readers(self, overwrite: Overwrite) -> bool:
        if self.keeper:
            self.keeper.on_overwrite(overwrite)
        return self.keeper is not None

    def allow_overwrite(self, packed: Any) -> bool:
        if self.dropper and self.dropper.owns(packed):
            packed.allow_overwrite()
            return True
        return bool(self.keeper and self.keeper.allow_overwrite(packed, self.foreign is not None))


_blocks: set[Block] = set()
_thread = threading.local()


def _entry(pair: Hooks | None) -> _Entry | None:
    """What a pair of ours stands for."""
    return owner_of(pair[1]) if pair else None


def _push(pushed: Block | Hooks) -> None:
    top = internals.top_hooks()
    below = _entry(top)
    keeper, dropper = (below.keeper, below.dropper) if below else (None, None)
    foreign: Hooks | None
    if isinstance(pushed, Block):
        keeper, dropper = pushed.keeper or keeper, pushed.dropper or dropper
        foreign = below.foreign if below else top
    elif below is None or _entry(pushed):
        return SAVED_TENSOR_HOOKS.install(*pushed)
    else:
        foreign = pushed
    entry = _Entry(pushed, keeper, dropper, foreign, None)
    pack, unpack = _over_foreign(entry, foreign) if foreign else _plain(entry)
    if isinstance(pushed, Block):
        pushed.unpack = None if foreign else unpack
    SAVED_TENSOR_HOOKS.install(pack, unpack)


def _marked(hooks: Hooks, entry: _Entry) -> Hooks:
    set_owner(hooks[1], entry)
    return hooks


def as_exact(pack: Any, unpack: Any) -> Hooks:
    """Mark hooks that keep and check each tensor as stock does, which are then not foreign."""
    hooks = pack, functools.partial(unpack)
    return _marked(hooks, _Entry(hooks, None, None, None, None))


def _plain(entry: _Entry) -> Hooks:
    keeper, dropper = entry.keeper, entry.dropper
    hooks: Any = keeper and keeper.with_fast_path(*_marked(keeper.hooks(), entry))
    return _marked(dropper.hooks_over(hooks), entry) if dropper else hooks


def _over_foreign(entry: _Entry, foreign: Hooks) -> Hooks:
    if entry.keeper is None:
        return _marked((foreign[0], functools.partial(foreign[1])), entry)
    hooks, entry.on_end = entry.keeper.hooks_over(foreign)
    if inspect.isfunction(foreign[0]):
        # checkpoint marks its hook with attributes, and later reads them off the stack.
        hooks[0].__dict__ = foreign[0].__dict__
    return _marked(hooks, entry)


def _pop() -> Block | Hooks | None:
    top = internals.top_hooks(even_if_tracing=True)
    if top is None:
        return None
    internals.pop_hooks()
    entry = _entry(top)
    if entry and entry.on_end:
        entry.on_end()
    return entry.pushed if entry else top


def _take_out(is_wanted: Callable[[Block | Hooks], bool]) -> None:
    above = []
    try:
        while (pushed := _pop()) and not is_wanted(pushed):
            above.append(pushed)
    finally:
        while above:
            _push(above.pop())


@internals.never_compiled
def _push_foreign(pack: Any, unpack: Any) -> None:
    _push((pack, unpack))


@internals.never_compiled
def _pop_foreign() -> None:
    _take_out(lambda pushed: not isinstance(pushed, Block))


@internals.never_compiled
def _top_foreign(even_if_tracing: bool) -> Hooks | None:
    """Selective checkpointing objects to the user's hooks, and ours must not pass for those."""
    top = internals.top_hooks(even_if_tracing)
    entry = _entry(top)
    return None if entry and not entry.foreign else top


@internals.never_compiled
def _disable(*arguments: Any, **options: Any) -> None:
    """torch.func allows no hooks, so the guards step aside and leave stock's own check."""
    if internals.hooks_are_allowed():
        _thread.aside = []
        while (entry := _entry(internals.top_hooks(even_if_tracing=True))) and not entry.foreign:
            _thread.aside.append(_pop())
    try:
        internals.disable_hooks(*arguments, **options)
    except BaseException:
        _enable()
        raise


@internals.never_compiled
def _enable() -> None:
    internals.enable_hooks()
    while getattr(_thread, "aside", None):
        _push(_thread.aside.pop())


_SHARED = internals.HookStack(_push_foreign, _pop_foreign, _top_foreign, _disable, _enable)


def start(block: Block) -> Block:
    _push(block)
    _blocks.add(block)
    HOOK_STACK_FUNCTIONS.install(_SHARED)
    return block


def stop(block: Block) -> None:
    top = internals.top_hooks()
    if top and top[1] is block.unpack:  # The usual case.
        internals.pop_hooks()
    elif block in getattr(_thread, "aside", ()):
        _thread.aside.remove(block)
    else:
        _take_out(lambda pushed: pushed is block)
    block.unpack = None
    _blocks.discard(block)
    if not _blocks:
        HOOK_STACK_FUNCTIONS.install()
        if _blocks:  # Another thread has started one meanwhile.
            HOOK_STACK_FUNCTIONS.install(_SHARED)


def keeper() -> Keeper | None:
    """Who would keep a tensor that this thread saved now."""
    entry = _entry(internals.top_hooks())
    return entry.keeper if entry else None


def dropper() -> Dropper | None:
    """Who would have the first choice of a tensor that this thread saved now."""
    entry = _entry(internals.top_hooks())
    return entry.dropper if entry and not entry.foreign else None


def has_only_our_hooks() -> bool:
    entry = _entry(internals.top_hooks())
    return bool(entry and not entry.foreign)
