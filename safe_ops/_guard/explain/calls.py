"""A function mode that follows each call of torch's, for ``diagnose()``.

It sees what no engine can: an op that stock refuses before it runs, where a tensor was made,
and each call of backward.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ... import _torch as internals
from ..._autograd.tensors import storage_of, tensors_in, version_or_zero
from ..._saved import sites
from ..._saved.engine import Engine
from ..._torch import hooks
from . import history, node_lines, writers
from .history import BACKWARDS

_ACCESSORS = "__get__", "__set__"
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class Event(NamedTuple):
    site: int = -1
    tick: int = 0
    is_partial: bool = False  # Whether it went through an index or a view.


def _memory_of(tensor: Tensor) -> Any:
    values = internals.values_of(tensor)
    return values.untyped_storage() if storage_of(values) else tensor


class Notes:
    """Something known of a tensor's memory, for as long as that lives."""

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()

    def get(self, tensor: Tensor, default: Any = None) -> Any:
        return self._known.get(_memory_of(tensor), default)

    def values(self) -> list[Any]:
        """Another thread may add a note meanwhile, so this goes through a copy of the keys."""
        keys = (alive() for alive in self._known.keyrefs())
        return [self._known[key] for key in keys if key is not None]

    def set(self, tensor: Tensor, value: Any) -> None:
        self._known[_memory_of(tensor)] = value


# They are the process's, since a guard may be made anew for each step.
writes = Notes()  # The latest, as an Event.
made_in_inference = Notes()  # A site.


class Call(NamedTuple):
    func: Any
    arguments: tuple[Any, ...]
    inputs: list[Tensor]  # The tensors among those.
    written: list[Tensor]
    result: Any
    options: dict[str, Any]
    has_drawn: bool  # Random numbers. This is known only inside a checkpoint.


class Observer(Protocol):
    engine: Engine

    def on_result(self, call: Call) -> None:
        """A call has returned."""

    def on_rebinding(self) -> None:
        """A tensor's ``.data`` is being assigned."""

    def count_draws(self) -> int: ...

    def on_interruption(self, call: Call) -> None:
        """An exception has ended a call, as it does the last of a checkpoint's recomputation."""

    def watched_hook(self, tensor: Tensor, hook: Callable[..., Any]) -> Callable[..., Any]:
        """What to register on a tensor in the place of this hook."""

    def explained(self, error: RuntimeError, func: Any, inputs: list[Tensor]) -> Exception | None:
        """What to raise in the place of a call's error."""


class Calls(internals.PassiveMode):
    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs or {})
        if getattr(func, "__name__", "") in _ACCESSORS:
            if func == _SET_DATA:
                self._observer.on_rebinding()
            return func(*args, **kwargs or {})
        return self._follow(func, args, kwargs or {})

    @internals.never_compiled
    def _follow(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if internals.in_tracing_mode() or internals.is_transforming():
            return func(*args, **kwargs)
        observer, inputs = self._observer, list(tensors_in((*args, *kwargs.values())))
        began, result = observer.engine.now(), None
        draws = observer.count_draws()
        with internals.without_torch_function():
            versions, made = list(map(version_or_zero, inputs)), history.note_inputs(inputs, began)
            if func is Tensor.register_hook and len(args) == 2:
                args = args[0], observer.watched_hook(*args)
        node_lines.note(observer.engine.now)

        def ended() -> Call:
            """An op that fails may have written first."""
            pairs = zip(inputs, versions, strict=True)
            written = [tensor for tensor, was in pairs if version_or_zero(tensor) != was]
            for tensor in written if func not in BACKWARDS else ():
                is_partial = (
                    func is Tensor.__setitem__ or tensor.numel() < internals.base_of(tensor).numel()
                )
                writes.set(tensor, Event(sites.here(), began, is_partial))
            arguments, has_drawn = (*args, *kwargs.values()), draws != observer.count_draws()
            has_drawn |= any(isinstance(value, torch.Generator) for value in arguments)
            return Call(func, arguments, inputs, written, result, kwargs, has_drawn)

        outer, writers.running.func = getattr(writers.running, "func", None), func
        try:
            with observer.engine.attributing([] if func in BACKWARDS else inputs):
                result = func(*args, **kwargs)
        except Exception as error:
            with internals.without_torch_function():
                observer.on_interruption(ended())
                is_stocks = isinstance(error, RuntimeError)
                explained = observer.explained(error, func, inputs) if is_stocks else None  # type: ignore[arg-type]
            if explained is None:
                raise
            raise explained from error
        finally:
            writers.running.func = outer
            if func in BACKWARDS and internals.running_backward() < 0:
                history.note_backward(func, kwargs, began, result)
        with internals.without_torch_function():
            node_lines.note(observer.engine.now)
            call = ended()
            if func not in BACKWARDS:
                history.note_results(inputs, [*tensors_in(result), *call.written], made, func)
            for tensor in tensors_in(result) if torch.is_inference_mode_enabled() else ():
                if tensor.is_inference() and made_in_inference.get(tensor) is None:
                    made_in_inference.set(tensor, sites.here())
            observer.on_result(call)
        return result

    def install(self) -> None:
        hooks.FUNCTION_MODE.install(self)

    def remove(self) -> None:
        internals.remove_function_mode(self)


@contextlib.contextmanager
def following(observer: Observer) -> Iterator[None]:
    """Follow calls inside a backward, where torch has switched the mode off."""
    present: list[Any] = []
    internals.change_function_modes(present.extend)
    mode = Calls(observer)
    if not any(isinstance(other, Calls) for other in present):
        mode.install()
    try:
        yield
    finally:
        mode.remove()
