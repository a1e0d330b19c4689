"""``diagnose()``: names the line at fault, and the cure."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, overload

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import _torch as internals
from .._autograd.tensors import storage_of, tensors_in
from .._saved import engines, exemptions, records, sites
from .._saved.blocks import FunctionT
from .._saved.engine import Engine
from .._torch import hooks
from .._torch.probes import Trial
from . import active, advice, errors, functions, needs, observation, protecting
from .cures import ctx_attributes
from .errors import InplaceError, quote
from .explain import calls, leaks, node_lines, shared_gradients, stock_errors, writers
from .explain.checkpoint_runs import CheckpointRun
from .explain.faults import Faults
from .explain.saved_tensors import SavedTensor
from .guard import Guard, Policy, Unpacked
from .protecting import Protection

_BANNED = "a tensor is a view and is being modified inplace, which stock PyTorch forbids."


class _Thread(threading.local):
    def __init__(self) -> None:
        self.runs: list[CheckpointRun] = []  # Those that are being recorded.


def _note_write(site: int) -> None:
    if isinstance(policy := active.policy(), _Diagnosis):
        with internals.without_torch_function():
            writers.note(policy.engine.now(), site)


def _prepare(engine: Engine) -> list[tuple[list[hooks.Hook], Trial]]:
    sites.write_listeners.add(_note_write)
    trial = needs.trial("diagnose", functools.partial(_Diagnosis, False), engine)
    return [*protecting.prepare(engine, cures=False), ([hooks.FUNCTION_MODE], trial)]


class _Diagnosis(Policy):
    is_careful = True

    def __init__(self, keep_going: bool) -> None:
        self.cures, self.faults = keep_going, Faults()
        self._thread = _Thread()
        self._protection = Protection("allow")
        self._cured = WeakIdKeyDictionary()
        self._hooked_views = WeakIdKeyDictionary()
        self._lost_hook = -1  # The site of the latest write to one of those.
        self._latest_rerun: CheckpointRun | None = None  # The first run of that checkpoint.

    def choose_engine(self) -> Engine:
        engine = engines.choose("diagnose", _prepare)
        if self.cures:  # It needs the hooks of protect() too, which has an engine of its own.
            engines.choose("protect", protecting.prepare)
        return engine

    def use(self, engine: Engine) -> None:
        super().use(engine)
        self._protection.engine, self._protection.copies = engine, self.copies

    def enter(self) -> calls.Calls:
        mode = calls.Calls(self)
        node_lines.skip()
        mode.install()
        return mode

    def exit(self, token: calls.Calls) -> None:
        token.remove()

    def report(self, error: InplaceError) -> None:
        """Raise a fault that can be cured, unless it is to be."""
        self.faults.add(error)
        if not self.cures:
            raise error

    # Saved tensors

    def allow_overwrite(self, packed: Any, has_foreign: bool) -> bool:
        saved = packed[0] if has_foreign else packed
        if not saved.may_be_overwritten and self._is_at_fault(saved, saved.record.copy(), None):
            self.report(saved.error())
        saved.may_be_overwritten = True
        return super().allow_overwrite(packed, has_foreign)

    @internals.never_compiled
    def pack(self, tensor: Tensor, keeps: bool = True) -> SavedTensor:
        with internals.without_torch_function():
            saved = SavedTensor(self.hold(tensor, keeps), tensor)
            saved.has_changed = self.watch_unheard(tensor)
        node_lines.note(self.engine.now, saved.saved_site)
        return saved

    def watch_unheard(self, tensor: Tensor) -> Callable[[], bool]:
        """Where the engine cannot hear an extension's write, a checksum finds it afterwards."""
        is_needed = self.engine.misses_extensions and storage_of(tensor)
        if not (is_needed and records.can_compare(tensor)):
            return bool
        unobserved, size = self.engine.unobserved, tensor.untyped_storage().nbytes()
        memory, before = internals.weak_storage(tensor), unobserved(records.checksum)(tensor)
        like = tensor.detach().new_empty(0)
        place = tensor.storage_offset(), tensor.shape, tensor.stride()

        def has_changed() -> bool:
            if (storage := memory()) is None or storage.nbytes() != size:
                return False
            return not records.checksum(like.new_empty(0).set_(storage, *place)).equal(before)

        return unobserved(has_changed)

    def _is_at_fault(
        self, saved: SavedTensor, copy: Tensor | None, unpacked: Unpacked | None
    ) -> bool:
        record = saved.record
        if saved.may_be_overwritten:
            return record.loss() is not None
        if unpacked and unpacked.is_own_copy(record):
            return False
        is_written = records.differs(record, copy, record.live()) or record.version_moved()
        if unpacked is None:
            return is_written or record.loss() is not None or saved.was_rebound(copy)
        # They may have kept or recomputed the right values.
        is_moved = is_written or record.was_rebound()
        return record.loss() is not None or (
            is_moved and records.differs(record, copy, unpacked.tensor)
        )

    @internals.never_compiled
    def unpack(self, saved: SavedTensor, unpacked: Unpacked | None = None) -> Tensor:
        with internals.without_torch_function():
            return self._unpack(saved, unpacked)

    def _unpack(self, saved: SavedTensor, unpacked: Unpacked | None) -> Tensor:
        record = saved.record
        if saved.first_backward is None and internals.running_backward() >= 0:
            saved.first_backward = internals.running_backward()
        copy = None if record.is_unread else record.copy()
        if not record.is_unread and self._is_at_fault(saved, copy, unpacked):
            if not exemptions.is_exempt(record, record.has_died(), lambda: True):
                self.report(saved.error(is_recomputed=bool(unpacked and unpacked.is_recomputed)))
                return self._protection.unpack(record, unpacked)
        elif saved.may_be_overwritten and copy is not None:
            return records.restored(record, copy)
        is_unheard = copy is None and not (record.is_unread or unpacked) and saved.has_changed()
        if is_unheard and exemptions.is_exempt(record, True, lambda: True) is False:
            raise saved.error()  # There is no copy to go on with.
        return unpacked.tensor if unpacked else record.live()

    # Calls

    def on_result(self, call: calls.Call) -> None:
        for run in self._thread.runs:
            self.engine.unobserved(run.add)(call)
        leaks.follow(call)
        inputs, written, result = call.inputs, call.written, call.result
        if torch.is_grad_enabled() and any(tensor in self._hooked_views for tensor in written):
            self._lost_hook = sites.here()
        for tensor in inputs if self._cured else ():
            if (kind := self._cured.get(tensor)) is None:
                continue
            if any(tensor is target for target in written):
                if tensor.requires_grad and torch.is_grad_enabled():
                    site = sites.here()
                    first = advice.HOOKED if kind == "hooked_output" else advice.VIEW
                    cure = advice.joined(first, advice.OUT_OF_PLACE, advice.PROTECT)
                    facts = quote("Written at", site)
                    self.report(stock_errors.build(_BANNED, kind, facts, cure, site, tensor=tensor))
                    self._cured.pop(tensor)
                continue
            for view in tensors_in(result):
                if view is not tensor and internals.base_of(view) is internals.base_of(tensor):
                    self._cured[view] = kind

    def count_draws(self) -> int:
        return self.engine.count_draws() if self._thread.runs else 0

    def on_rebinding(self) -> None:
        for run in self._thread.runs:
            run.rebound = sites.here()

    def on_interruption(self, call: calls.Call) -> None:
        for run in self._thread.runs:
            if run.first:
                self.engine.unobserved(run.add_inputs)(call)

    def watched_hook(self, tensor: Tensor, hook: Callable[..., Any]) -> Callable[..., Any]:
        if internals.base_of(tensor) is not tensor and not tensor.is_leaf:
            self._hooked_views[tensor] = True
        return shared_gradients.watched_hook(hook, id(tensor), self)

    def explained(self, error: RuntimeError, func: Any, inputs: list[Tensor]) -> Exception | None:
        return self.explain(error, sites.here(), inputs, func in calls.BACKWARDS)

    def explain(
        self, error: BaseException, site: int, inputs: list[Tensor], is_backward: bool
    ) -> InplaceError | None:
        """What to raise in the place of an error that ends the run, which is listed either way."""
        explained = None
        if stock_errors.kind_of(error) == "recomputation" and self._latest_rerun:
            explained = self._latest_rerun.error(None, None, error)  # type: ignore[arg-type]
        elif isinstance(error, RuntimeError):
            lost_hook, rerun = self._lost_hook, self._latest_rerun
            reentrant = rerun.site if rerun and rerun.changes_kernels else -1
            explained = stock_errors.explain(error, site, inputs, is_backward, lost_hook, reentrant)
        errors.add_hint(error, "diagnose")
        if isinstance(fault := explained or error, InplaceError):
            self.faults.add(fault, ends_run=self.cures)
        return explained

    def note_cured(self, tensor: Tensor, kind: str) -> Tensor:
        self._cured[tensor] = kind
        return tensor

    def note_forbidden(self, tensor: Tensor, kind: str) -> Tensor:
        stock_errors.hooked.set(tensor, True)
        return tensor

    # Recomputation

    def _record(self, run: CheckpointRun) -> Callable[[], None]:
        """Add each call to a run, until the function that this returns is called."""
        runs = self._thread.runs
        runs.append(run)

        def end() -> None:
            run.ended = self.engine.now()
            runs.remove(run)

        return end

    def in_checkpoint(
        self,
    ) -> tuple[Callable[[], contextlib.AbstractContextManager[Any]], Callable[[], None]]:
        run = CheckpointRun()
        return functools.partial(self._rerunning, run), self._record(run)

    @contextlib.contextmanager
    def _rerunning(self, first: CheckpointRun) -> Iterator[None]:
        again, cause = CheckpointRun(first), None
        end, self._latest_rerun = self._record(again), first
        try:
            with calls.following(self):
                yield
        except RuntimeError as error:
            is_own = isinstance(error, InplaceError)  # The two runs tell more about other noise.
            if (is_own and errors.OTHER_NOISE not in str(error)) or not self._difference(
                first, again
            ):
                raise
            cause = None if is_own else error
        finally:
            end()
        if (found := self._difference(first, again)) or again.undrawn >= 0:
            raise first.error(again, found or None, cause) from cause
        if leak := first.outputs.first_leak(again.outputs):
            raise leak.error(first.site)

    def _difference(self, first: CheckpointRun, again: CheckpointRun) -> Any:
        with internals.without_torch_function(), internals.outside_dispatch_modes():
            return again.steps and self.engine.unobserved(first.first_difference)(again)

    # Functions

    @contextlib.contextmanager
    def in_forward(self, ctx: Any) -> Iterator[None]:
        node_lines.note(self.engine.now)
        if not internals.is_checkpoint_function(internals.function_of(ctx)):
            yield
            return
        rerun, end = self.in_checkpoint()

        def around(ctx: Any, backward: Callable[..., Any], grads: Any) -> Any:
            with rerun():
                return backward(*grads)

        functions.surround_backward(ctx, around)
        try:
            yield
        finally:
            end()

    def after_forward(self, ctx: Any) -> None:
        if kept := ctx_attributes.pack(ctx, self):
            functions.surround_backward(ctx, functools.partial(self._checking_attributes, kept))
        shared_gradients.watch(ctx, self)

    def _checking_attributes(
        self,
        kept: list[ctx_attributes.Attribute],
        ctx: Any,
        backward: Callable[..., Any],
        grads: Any,
    ) -> Any:
        is_lost = self.engine.unobserved(self._protection.is_attribute_lost)
        lost = {
            t.storage: (attribute.name, t)
            for attribute in ctx_attributes.suspects(kept, self.engine)
            for t in attribute.packed.values()
            if is_lost(t.record) or (t.record.copy() is None and t.has_changed())
        }
        if not lost:
            return backward(*grads)
        if self.cures and all(is_lost(saved.record) for _, saved in lost.values()):
            for name, saved in lost.values():
                self.report(saved.error(name))
            return self._protection.with_old_attributes(kept, ctx, backward, grads)

        def on_read(tensor: Tensor) -> None:
            if found := lost.get(storage_of(tensor)):
                raise found[1].error(found[0])

        with observation.Reads(self.engine, on_read):
            return backward(*grads)


class Diagnoser(Guard):
    """What :func:`diagnose` returns. The forward and the backward should both be inside it.

    Write ``with diagnose():``, put ``@diagnose`` on a function, or call ``start()`` and later
    ``stop()``. It does nothing until then. ``faults`` lists what it has found.
    """

    _policy: _Diagnosis

    @property
    def faults(self) -> list[InplaceError]:
        """One error for each distinct fault so far, in the order in which they were met."""
        return self._policy.faults.errors()

    def send_faults_to(self, listener: Callable[[str, InplaceError], None]) -> None:
        """Call this with each fault's key and error, and print no list when a block ends."""
        self._policy.faults.listener = listener

    def explain(self, error: BaseException) -> InplaceError | None:
        """Our account of an error that has ended a block, if it needs one and we have one.

        No mode sees an error of a Function's ``apply``, or of one of our own ops.
        """
        if isinstance(error, InplaceError) and error in self._policy.faults.met:
            return None
        return self._policy.explain(error, sites.raised_at(error.__traceback__), [], False)

    def _end(self, token: Any) -> None:
        super()._end(token)
        if self._policy.cures and not self._policy.faults.listener:
            print(self._policy.faults.summary(), file=sys.stderr)

    @internals.never_compiled
    def __exit__(self, *exception: Any) -> None:
        error = exception[1]
        try:
            explained = None if error is None else self.explain(error)
        finally:
            super().__exit__()
        if explained:
            raise explained from error


@overload
def diagnose(function: FunctionT, /) -> FunctionT: ...
@overload
def diagnose(*, keep_going: bool = False) -> Diagnoser: ...
def diagnose(function: Any = None, /, *, keep_going: bool = False) -> Any:
    """Raise :class:`InplaceError` for an overwritten tensor, or for any sibling of that fault.

    Args:
        keep_going: cure what :func:`protect` can, go on, and list each distinct fault once
            when the block ends. They are also in ``faults``.

    The error gives the kind, the line at fault and the cure. Faults that stock misses are
    caught too. It is slow, so use it to debug. It is a context manager and a decorator,
    and has ``start()`` and ``stop()``.

    >>> import torch
    >>> try:
    ...     with diagnose():
    ...         y = torch.zeros(2, requires_grad=True).sigmoid()
    ...         y.add_(1).sum().backward()
    ... except InplaceError as error:
    ...     print(error.kind)
    producer_output
    """
    guard = Diagnoser("diagnose", _Diagnosis(bool(keep_going)))
    return guard if function is None else guard(function)
