"""One forward and backward of a model, measured, that leaves no trace."""

import contextlib
import functools
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch as internals
from .._autograd.stand_ins import Checked
from .._autograd.tensors import storage_of
from .._fusion.norms import FUSED
from .._saved import stack
from . import checkpointing
from .allocations import LAYER, LOSS, peak_by_owner
from .recompute import Recomputer, recorder
from .sandbox import Copier, sandboxed, state_of

_TIMED_SECONDS, _MOST_TIMED_STEPS = 0.3, 5


class Figures(NamedTuple):
    kept: Counter[str]  # Bytes, by the layer that first saved each storage.
    peak: int | None
    at_peak: Counter[str]  # Bytes, by the layer that allocated them.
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
        frame: FrameType | None = sys._getframe()
        while frame := frame and frame.f_back:
            is_call = frame.f_code is internals.outer_module_call_code()
            if is_call and (name := self._names.get(id(frame.f_locals["self"]))) is not None:
                return name
        return ""

    def count(self, packed: Any, owner: str | None = None) -> Any:
        if packed is not None and internals.running_backward() < 0:
            self.alive.append(packed)
            for key, size in packed.storages():
                self.kept[owner or self._running_layer()] += size * (key not in self._seen)
                self._seen.add(key)
        return packed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._recorder, name)

    def hooks_over(self, inner: Any) -> Any:
        pack, unpack = self._recorder.hooks_over(None)
        return lambda tensor: self.count(pack(tensor)), unpack

    def hold(self, tensor: Tensor) -> Any:
        held = self.count(self._recorder.hold(tensor), LOSS)
        self.kept[LOSS] += 0 if held else tensor.nbytes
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


def _mark_ranges(model: nn.Module) -> None:
    """Show the profiler each layer's forward. Do this in a sandbox, which takes it off again."""

    def ranged(name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        return torch.autograd.profiler.record_function(LAYER + name)(
            lambda *a, **k: forward(*a, **k)
        )

    if not any(FUSED in vars(layer) for layer in model.modules()):
        for name, layer in model.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                vars(layer)["forward"] = ranged(name, layer.forward)


def _backward(loss: Tensor, leaves: list[Tensor], norms: dict[int, Tensor] | None) -> None:
    """Each gradient is thrown away as soon as it is made, and no ``.grad`` is touched."""

    def discard(place: int, grad: Tensor | None) -> Tensor | None:
        if grad is None or grad.is_sparse:
            return grad
        if norms is not None:
            norms[place] = torch.linalg.vector_norm(grad)
        return grad.new_zeros(()).expand_as(grad)

    with contextlib.ExitStack() as undo:
        for place, leaf in enumerate(leaves):
            undo.enter_context(leaf.register_hook(functools.partial(discard, place)))
        torch.autograd.grad(loss, leaves, allow_unused=True)


def _loss_of(outputs: Any) -> Tensor | None:
    own = outputs.get("loss") if isinstance(outputs, dict) else None
    sums = [t.sum().real for t in _tensors_in(outputs if own is None else own) if t.requires_grad]
    return sum(sums[1:], sums[0]) if sums else None


def _step(
    model: nn.Module, call: tuple[Any, Any], context: Any, norms: dict[int, Tensor] | None = None
) -> bool:
    """Say whether a backward has run. norms is given the norm of each gradient."""
    with torch.enable_grad():
        copier = Copier()
        args, kwargs = copier.copy(call)
        leaves = [*(p for p in model.parameters() if p.requires_grad), *copier.leaves]
        del copier
        with context:
            loss = _loss_of(model(*args, **kwargs))
        del args, kwargs
        with contextlib.suppress(RuntimeError):  # The model may be one that stock refuses.
            if loss is not None:
                _backward(loss, leaves, norms)
                return True
    return False


def _clock(device: torch.device) -> float:
    if device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _tensors_of(model: nn.Module, inputs: Any, keywords: Any) -> list[Tensor]:
    return [*model.parameters(), *_tensors_in((inputs, keywords)), *model.buffers()]


@contextlib.contextmanager
def _fresh_call(
    model: nn.Module, inputs: Any, keywords: Any, checkpoints: bool
) -> Iterator[tuple[Any, Any]]:
    with sandboxed(model, {tensor.device for tensor in _tensors_of(model, inputs, keywords)}):
        yield inputs, keywords | (checkpointing.switch_on(model) if checkpoints else {})


def is_checkpointing_harmless(model: nn.Module, inputs: Any, keywords: Any) -> bool:
    """Whether a step whose blocks run twice gives stock's gradients, and leaves stock's state."""
    effects = []
    for checkpoints in (False, True):
        with _fresh_call(model, inputs, keywords, checkpoints) as call:
            norms: dict[int, Tensor] = {}
            if not _step(model, call, contextlib.nullcontext(), norms):
                return False
            effects.append((norms, state_of(model)))
    try:  # A GPU adds in a varying order, which the tolerance allows for.
        torch.testing.assert_close(effects[0][1], effects[1][1], equal_nan=True)
        torch.testing.assert_close(
            effects[0][0], effects[1][0], rtol=1e-2, atol=1e-5, equal_nan=True
        )
    except AssertionError:
        return False
    return True


def _device_of(tensors: list[Tensor]) -> torch.device:
    return tensors[0].device if tensors else torch.device("cpu")


def _time(
    model: nn.Module, device: torch.device, fresh_call: Any, recomputes: bool
) -> float | None:
    """The fastest of a few steps, or None if backward fails."""
    times: list[float] = []
    while sum(times) < _TIMED_SECONDS and len(times) < _MOST_TIMED_STEPS:
        with fresh_call() as call:
            start = _clock(device)
            if not _step(model, call, Recomputer() if recomputes else contextlib.nullcontext()):
                return None
            times.append(_clock(device) - start)
    return min(times)


def time_in_channels_last(
    model: nn.Module, inputs: Any, keywords: Any, *, recomputes: bool, checkpoints: bool
) -> float | None:
    """None if ``model.to(memory_format=...)`` would change no weight, or the model then fails."""
    layout = torch.channels_last
    twins = {
        id(p): nn.Parameter(p.detach().clone(memory_format=layout), p.requires_grad)
        for p in model.parameters()
        if p.dim() == 4 and p.layout == torch.strided
    }
    if all(p.stride() == twins.get(id(p), p).stride() for p in model.parameters()):
        return None

    @contextlib.contextmanager
    def fresh_call() -> Iterator[tuple[Any, Any]]:
        with _fresh_call(model, inputs, keywords, checkpoints) as call:
            for layer in model.modules():  # The sandbox has copied these tables.
                if isinstance(table := internals.state_tables(layer)[0], dict):
                    table.update({name: twins.get(id(p), p) for name, p in table.items()})
            yield call

    device = _device_of(_tensors_of(model, inputs, keywords))
    with contextlib.suppress(RuntimeError):  # A view() may not fit the layout.
        _time(model, device, fresh_call, recomputes)  # The first step chooses the kernels.
        return _time(model, device, fresh_call, recomputes)
    return None


def measure(
    model: nn.Module,
    inputs: tuple[Any, ...],
    keywords: dict[str, Any],
    *,
    recomputes: bool = False,
    checkpoints: bool = False,
    is_timed: bool = False,
) -> Figures:
    """The peak is None where there is no backward to run, or it fails, or it cannot be measured."""
    tensors = _tensors_of(model, inputs, keywords)
    device = _device_of(tensors)
    fresh_call = functools.partial(_fresh_call, model, inputs, keywords, checkpoints)
    with fresh_call() as call:
        counting, outcomes = _Counting(model), []

        def counted_step() -> None:
            outcomes.append(_step(model, call, counting.forward(recomputes)))

        peak, at_peak = 0, Counter[str]()
        if internals.is_profiling():  # There can be only one profiler.
            counted_step()
        else:
            _mark_ranges(model)
            peak, at_peak = peak_by_owner(counted_step, device.type)
    seconds = _time(model, device, fresh_call, recomputes) if is_timed and outcomes[0] else None
    return Figures(+counting.kept, peak if peak and outcomes[0] else None, at_peak, seconds)
