"""Refuses a cure if a backward hook or a custom Function reads the overwritten tensor itself.

A guard gives a copy only to what has saved the tensor. The other readers of Note [Unchecked
readers] in _autograd/readers.py get the new values, where stock would have stopped the backward.

1. A hook or a custom Function is *observed*: its backward runs under a function mode, which logs
   the storages that it reads. A hook that no guard saw being registered is found as a backward
   starts, and counts as older than any write.
2. Backward raises if such a reader has read a tensor after a write, had appeared before that write,
   and the tensor is cured. The read and the cure may come in either order, in any backward.
3. No mode sees what is done with an array. So a cure is refused if an observed reader came before
   the write and either holds an array of borrowed memory, or NumPy has seen the tensor's memory.
4. A cure is refused if a reader appeared outside any guard, between the making of the tensor and
   the write. A Function or a block of saved-tensor hooks is not observed there.

For example, ``h.register_hook(lambda grad: grad * (h > 0))`` and then ``h += 1`` is refused by
rule 2, while a hook that only stores its gradient is no obstacle.
"""

import bisect
import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .. import _torch as internals
from .._autograd import graph, read_times
from .._autograd.tensors import storage_of, tensors_in, version_or_zero
from .._saved.engine import Engine
from .._torch import hooks
from .cured import Cure, history_of

_OBSERVED = "safe_ops_observed"
_READ = (
    "A backward hook or a custom Function reads that tensor in backward, and would get the new "
    "values. Give it a clone(), or write out of place."
)
_ARRAY = (
    "A backward hook, or a custom Function such as one that recomputes, may hold that tensor as an "
    "array, and would get the new values. Give it a clone(), or write out of place."
)
_OUTSIDE = (
    "A backward hook, a custom Function or a block of saved-tensor hooks came before that write, "
    "outside the guard, and may need the old values. Move it inside, or write out of place."
)


class Reads(internals.PassiveMode):
    """Reports each tensor whose values are read, and not just its shape."""

    _BLIND = re.compile(
        "__get__|__len__|size|dim|numel|stride|type|element_size|is_(contiguous|floating_point)"
        "|untyped_storage|storage_offset"
        "|new_(empty|zeros|ones|full)|(empty|zeros|ones|full)_like|(view|reshape|expand|type)_as"
    )

    def __init__(self, engine: Engine, on_read: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._engine, self._on_read = engine, on_read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs or {})
        return self._follow(func, args, kwargs or {})

    @internals.never_compiled
    def _follow(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = list(tensors_in((*args, *kwargs.values())))
        name = getattr(func, "__name__", "")
        if self._BLIND.fullmatch(name):
            inputs = inputs[:1] if name.endswith("_as") else []
        with internals.without_torch_function():
            given = [(t, version_or_zero(t)) for t in inputs if storage_of(t)]
        with self._engine.attributing(inputs):
            result = func(*args, **kwargs)
        with internals.without_torch_function():
            for tensor, version in given:
                # A buffer that backward fills, or adds to, is meant to be as it is now.
                if version_or_zero(tensor) == version and storage_of(result) != storage_of(tensor):
                    self._on_read(tensor)
        return result


def _is_borrowed_array(value: Any) -> bool:
    is_array = hasattr(type(value), "__dlpack__") and not isinstance(value, Tensor)
    return is_array and getattr(value, "base", value) is not None


class Observed:
    """One reader. It lives as long as the graph or the tensor that holds it."""

    def __init__(self, engine: Engine, kept: Iterable[Any] = (), saved: Any = None) -> None:
        self._saved = [
            (storage_of(t), internals.watch_version(t))
            for t in saved or ()
            if storage_of(t) and not t.is_inference()
        ]
        engine.date_writes()
        self._engine, self.tick = engine, engine.now()
        self.next_node = internals.next_sequence_number()
        history = history_of(engine)
        history.observed.add(self)
        if any(map(_is_borrowed_array, kept)):
            history.holding_arrays.add(self)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*arguments)
        # If what it has saved is unchanged as it starts, any later write is its own.
        checked = {storage for storage, has_moved in self._saved if not has_moved()}
        mode = Reads(self._engine, lambda t: None if storage_of(t) in checked else self._on_read(t))
        try:
            hooks.FUNCTION_MODE.install(mode)
            return function(*arguments)
        finally:
            internals.remove_function_mode(mode)

    def wrap(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(hook)
        def observed(*arguments: Any) -> Any:
            return self.run(hook, *arguments)

        vars(observed)[_OBSERVED] = True
        return observed

    def _on_read(self, tensor: Tensor) -> None:
        engine, storage = self._engine, storage_of(tensor)
        cure = history_of(engine).cures.get(storage)
        if cure and self.tick < cure.written_until:
            raise cure.make_error(_READ)
        times = read_times.kept_for(storage, tensor.untyped_storage())
        earliest, _ = times.get(engine, (self.tick, 0))
        times[engine] = min(earliest, self.tick), engine.now()


def note_unobserved(engine: Engine) -> None:
    """A reader has appeared outside any guard."""
    engine.date_writes()
    history_of(engine).unobserved.append((engine.now(), internals.next_sequence_number()))


def _came_between(cure: Cure, tick: int, next_node: int, oldest: Callable[[], float]) -> bool:
    """Between the tensor's making, which for a leaf oldest() gives, and its last write."""
    if tick > cure.written_until:
        return False
    if not tick or 0 < cure.saved_at < tick:
        return True
    return next_node <= cure.saver and next_node > (
        oldest() if cure.producer < 0 else cure.producer
    )


def check(engine: Engine, cure: Cure, memory: torch.UntypedStorage | None) -> None:
    """Apply rules 2 to 4 to a cure without which stock would have stopped."""
    history = history_of(engine)
    appeared, read = read_times.of(cure.storage).get(engine, (0, 0))
    if appeared < cure.written_until and cure.written_from < read:
        raise cure.make_error(_READ)
    is_exported = memory is not None and not memory.resizable()
    for reader in history.observed if is_exported else history.holding_arrays:
        if _came_between(cure, reader.tick, reader.next_node, graph.oldest_node):
            raise cure.make_error(_ARRAY)
    log = history.unobserved
    before = bisect.bisect(log, (cure.written_until,))
    last = log[before - 1] if before else None
    # A full log drops its oldest entry, and so shifts if another thread has just added one.
    is_lost = last[0] >= cure.written_until if last else len(log) == log.maxlen
    if is_lost or (last and _came_between(cure, *last, lambda: math.inf)):
        raise cure.make_error(_OUTSIDE)


def observe_hooks(engines: list[Engine], table: dict[int, Any], undo: contextlib.ExitStack) -> None:
    """Observe those of a node or a tensor that are not observed yet, until undo is closed."""

    def restore(key: int, hook: Any) -> None:
        if key in table:  # A hook may remove itself.
            table[key] = hook

    for key, hook in list(table.items()):
        if type(hook) is graph.OwnHook or getattr(hook, _OBSERVED, False):
            continue
        for engine in engines:
            (reader := Observed(engine)).tick = 0
            table[key] = reader.wrap(table[key])
            undo.callback(history_of(engine).observed.discard, reader)  # A traceback may hold it.
        undo.callback(restore, key, hook)
