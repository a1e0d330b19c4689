"""One forward and backward of a model, measured, that leaves no trace."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch as internals
from .._autograd import graph
from .._autograd.stand_ins import Checked
from .._autograd.tensors import storage_of
from .._saved import stack
from . import checkpointing
from .allocations import live_and_peak
from .recompute import Recomputer, recorder
from .sandbox import Copier, sandboxed, state_of

_TIMED_SECONDS, _MOST_TIMED_STEPS = 0.3, 5


class Way(NamedTuple):
    mark: Callable[[nn.Module], None] | None = None  # It is applied to each layer.
    recomputes: bool = False
    checkpoints: bool = False
    patches: bool = False
    compiles: bool = False


class Figures(NamedTuple):
    kept: Counter[str]  # Bytes, by the layer that first saved each storage.
    peak: int | None
    seconds: float | None


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in internals.leaves_of(value) if isinstance(leaf, Tensor)]


class _Counting:
    """Wraps what keeps saved tensors. Parameters and buffers are kept in any case."""

    def __init__(self, model: nn.Module) -> None:
        self.kept: Counter[str] = Counter()
        self._recorder: Any = recorder()
        self._names = {id(layer): name for name, layer in model.named_modules()}
        self._seen = set(map(storage_of, (*model.parameters(), *model.buffers())))
        self.alive: list[Any] = []  # Or another storage could take an identity.

    def _running_layer(self) -> str:
        """Hooks would tell this too, but they would keep a norm and its activation apart."""
        for frame in graph.frames():
            is_call = frame.f_code is internals.outer_module_call_code()
            if is_call and (name := self._names.get(id(frame.f_locals["self"]))) is not None:
                return name
        return ""

    def count(self, packed: Any) -> Any:
        if packed is not None and internals.running_backward() < 0:
            self.alive.append(packed)
            for key, size in packed.storages():
                self.kept[self._running_layer()] += size * (key not in self._seen)
                self._seen.add(key)
        return packed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._recorder, name)

    def hooks_over(self, inner: Any) -> Any:
        pack, unpack = self._recorder.hooks_over(None)
        return lambda tensor: self.count(pack(tensor)), unpack

    def hold(self, tensor: Tensor) -> Any:
        held = self.count(self._recorder.hold(tensor))
        self.kept[self._running_layer()] += 0 if held else tensor.nbytes
        return held

    @contextlib.contextmanager
    def forward(self, recomputes: bool) -> Iterator[None]:
        chosen: Any = self
        hooks = torch.autograd.graph.saved_tensors_hooks(
            *stack.as_exact(lambda t: self.count(Checked(t)), Checked.__call__)
        )
        try:
            with Recomputer(chosen) if recomputes and self._recorder else hooks:
                yield
        finally:
            self.alive.clear()


def _backward(loss: Tensor, first: int, model: nn.Module, norms: dict[int, Tensor] | None) -> None:
    """Each gradient is thrown away as soon as it is made, and no ``.grad`` is touched."""

    def discard(place: int, grad: Tensor | None) -> Tensor | None:
        if grad is None or grad.is_sparse:
            return grad
        if norms is not None:
            norms[place] = torch.linalg.vector_norm(grad)
        return grad.new_zeros(()).expand_as(grad)

    nodes = graph.walk(graph.nodes_of([loss]), set(), first)
    found = (graph.leaf_of(source) for node in nodes for source in graph.inputs_of(node))
    leaves = [
        t for t in dict.fromkeys([*model.parameters(), *found]) if t is not None and t.requires_grad
    ]
    with contextlib.ExitStack() as undo:
        for place, leaf in enumerate(leaves):
            undo.enter_context(leaf.register_hook(graph.OwnHook(discard, place)))
        torch.autograd.grad(loss, leaves, allow_unused=True)


def _loss_of(outputs: Any) -> Tensor | None:
    own = outputs.get("loss") if isinstance(outputs, dict) else None
    sums = [t.sum().real for t in _tensors_in(outputs if own is None else own) if t.requires_grad]
    return sum(sums[1:], sums[0]) if sums else None


class Trial:
    """The user's call, which is run each time on copies of the inputs and of the model's state."""

    def __init__(self, model: nn.Module, inputs: Any, keywords: Any, way: Way) -> None:
        self.model, self._call, self._way = model, (inputs, keywords), way
        tensors = [*model.parameters(), *_tensors_in(self._call), *model.buffers()]
        self.devices = list(dict.fromkeys(t.device for t in tensors)) or [torch.device("cpu")]

        def forward(args: Any, kwargs: Any) -> Any:
            is_step = len(args) == 1 and not kwargs and callable(args[0])
            return args[0](model) if is_step else model(*args, **kwargs)

        self._forward = forward
        if way.compiles:
            from .._backend import compile_graph

            # Dynamo keeps what it compiles with the code, so each trial has code of its own.
            forward.__code__ = forward.__code__.replace()
            self._forward = torch.compile(forward, backend=compile_graph)

    @contextlib.contextmanager
    def sandbox(self) -> Iterator[None]:
        eagerly = contextlib.nullcontext if self._way.compiles else internals.running_eagerly
        with sandboxed(self.model, self.devices), eagerly(), torch.enable_grad():
            if self._way.checkpoints:
                checkpointing.switch_on(self.model)
            yield

    def step(self, context: Any = None, norms: dict[int, Tensor] | None = None) -> bool:
        """Say whether a backward has run. norms is given the norm of each gradient."""
        first = internals.next_sequence_number()
        if context is None:
            is_lean = self._way.recomputes and recorder()
            context = Recomputer(recorder()) if is_lean else contextlib.nullcontext()
        call = Copier().copy(self._call)
        with context:
            loss = _loss_of(self._forward(*call))
        del call
        with contextlib.suppress(RuntimeError):  # The model may be one that stock refuses.
            if loss is not None:
                _backward(loss, first, self.model, norms)
                return True
        return False

    def time(self, prepare: Callable[[], None] = lambda: None) -> float | None:
        """The fastest of a few steps, or None if backward fails."""
        times: list[float] = []
        while len(times) < 2 or (sum(times) < _TIMED_SECONDS and len(times) < _MOST_TIMED_STEPS):
            with self.sandbox():
                prepare()
                start = _clock(self.devices[0])
                if not self.step():
                    return None
                times.append(_clock(self.devices[0]) - start)
        return min(times)

    def measure(self, is_timed: bool = False) -> Figures:
        """The peak is None where backward does not run, or where it cannot be measured."""
        with self.sandbox():
            counting, outcomes = _Counting(self.model), []

            def counted_step() -> Any:
                outcomes.append(self.step(counting.forward(self._way.recomputes)))

            # There can be only one profiler.
            is_free, device = not internals.is_profiling(), self.devices[0].type
            peak = live_and_peak(counted_step, device)[1] if is_free else counted_step()
        seconds = self.time() if is_timed and outcomes[0] else None
        return Figures(+counting.kept, peak if peak and outcomes[0] else None, seconds)

    def time_in_channels_last(self) -> float | None:
        """None if that layout would change no weight, or if the model then fails."""
        twins = {
            p: nn.Parameter(p.detach().clone(memory_format=torch.channels_last), p.requires_grad)
            for p in self.model.parameters()
            if p.dim() == 4 and p.layout == torch.strided
        }

        def prepare() -> None:
            for layer in self.model.modules():  # The sandbox has copied these tables.
                if isinstance(table := internals.state_tables(layer)[0], dict):
                    table.update({name: twins.get(p, p) for name, p in table.items()})

        with contextlib.suppress(RuntimeError):  # A view() may not fit the layout.
            if any(p.stride() != twin.stride() for p, twin in twins.items()):
                return self.time(prepare)
        return None


def _clock(device: torch.device) -> float:
    if device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def is_checkpointing_harmless(model: nn.Module, inputs: Any, keywords: Any) -> bool:
    """Whether a step whose blocks run twice gives stock's gradients, and leaves stock's state."""
    effects = []
    for trial in (Trial(model, inputs, keywords, Way(checkpoints=c)) for c in (False, True)):
        with trial.sandbox():
            norms: dict[int, Tensor] = {}
            if not trial.step(norms=norms):
                return False
            effects.append((norms, state_of(model)))
    try:  # A GPU adds in a varying order, which the tolerance allows for.
        torch.testing.assert_close(effects[0][1], effects[1][1], equal_nan=True)
        torch.testing.assert_close(*(e[0] for e in effects), rtol=1e-2, atol=1e-5, equal_nan=True)
    except AssertionError:
        return False
    return True
