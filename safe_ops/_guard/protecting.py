"""``protect()``: backward sees every tensor as it was when it was saved."""

import functools
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from traceback import FrameSummary
from typing import Any, Literal, overload

import torch
from torch import Tensor

from .. import _torch as internals
from .._autograd.tensors import storage_of, tensors_in
from .._saved import callers, engines, exemptions, records, sites
from .._saved.blocks import FunctionT
from .._saved.engine import Engine
from .._saved.records import Record
from .._torch import Hooks
from .._torch.hooks import Hook
from .._torch.probes import Trial
from . import advice, errors, functions, needs, recomputation
from .cured import Cure
from .cures import ctx_attributes
from .errors import InplaceError, StaleParameterWarning, place
from .guard import Guard, Policy, Unpacked

Parameters = Literal["warn", "allow", "raise"]
# Lets Python's default filter show a line's warning once, however many guards are made.
_shown: dict[Any, Any] = {}


@dataclass(frozen=True)
class Copies:
    """The copies that one line made necessary."""

    line: FrameSummary | None
    count: int
    bytes: int
    _library: FrameSummary | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        line = place(sites.Site(self.line, self._library))
        return f"<{line}: {self.count} copies, {self.bytes:,} bytes>"


def _refusal(record: Record, is_parameter: bool) -> "functools.partial[InplaceError]":
    """Makes the error, given the problem. It does not keep the record's copy alive."""
    kind = "parameter" if is_parameter else "shared_input" if record.requires_grad else "buffer"
    return functools.partial(errors.refusal, sites.site(record.culprit().site), record.shape, kind)


def _loss(record: Record, loss: str) -> InplaceError:
    problem = f"No copy could be made: {errors.LOSSES[loss]}. Write to a clone() instead."
    return _refusal(record, record.is_parameter)(problem)


def _attribute_refusal(record: Record, problem: str) -> InplaceError:
    words = f"A Function keeps it in its ctx, and the copy {problem}. Write out of place."
    return errors.refusal(sites.site(record.culprit().site), record.shape, "ctx_attribute", words)


def prepare(engine: Engine, *, cures: bool = True) -> list[tuple[list[Hook], Trial]]:
    needed = needs.hooks_for(engine, cures)
    return [(needed, needs.trial("protect", functools.partial(Protection, "allow"), engine))]


def _is_worth_comparing(record: Record, copy: Tensor, is_parameter: bool, function: Any) -> bool:
    """On a GPU each comparison is a stall, so values are compared only where the answer decides."""
    return (
        copy.is_cpu
        or (function is not None and not internals.is_compiled_node(function))
        or (is_parameter and not sites.site(record.culprit().site).is_in_forward)
    )


def _is_exempt(engine: Engine, record: Record, copy: Tensor) -> bool:
    """Whether this is a tensor that stock's own op writes after saving it, as batch norm does."""
    may_look = functools.partial(recomputation.may_look_at_node, engine)
    is_exempt = exemptions.is_exempt(record, record.has_died(), may_look)
    if is_exempt is None and records.differs(record, copy, record.live()):
        raise _loss(record, "hidden")
    return bool(is_exempt)


class Protection(Policy):
    cures = True

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters
        self.totals: dict[int, tuple[int, int]] = {}  # See Record.count_copy().
        self.warned: set[int] = set()

    def choose_engine(self) -> Engine:
        return engines.choose("protect", prepare)

    def with_fast_path(self, pack: Any, unpack: Any) -> Hooks:
        return self.engine.fast_hooks(self.copies, pack, unpack)

    @internals.never_compiled
    def pack(self, tensor: Tensor, keeps: bool = True) -> Record:
        with internals.without_torch_function():
            record = self.hold(tensor, keeps)
            record.count_copy(self.totals)
        return record

    @internals.never_compiled
    def unpack(self, record: Any, unpacked: Unpacked | None = None) -> Tensor:
        if record.is_unread:
            return unpacked.tensor if unpacked else record.live()
        record.count_copy(self.totals)
        copy = record.copy()
        if loss := record.loss():
            if unpacked and unpacked.is_own_copy(record):
                return unpacked.tensor
            raise _loss(record, loss)
        if copy is None:
            return unpacked.tensor if unpacked else record.for_backward()
        with internals.without_torch_function():
            return self._cure(record, copy, unpacked)

    def _cure(self, record: Record, copy: Tensor, unpacked: Unpacked | None) -> Tensor:
        """The tensor for backward, when a write may have reached the record."""
        function, culprit, live = callers.running_function(), record.culprit(), record.live()
        if live is None:  # Its memory has gone, so no recomputation can have read a write to it.
            return records.restored(record, copy)
        self.engine.note_copy_used(record, function)
        if function is not None or callers.is_in_foreign_unpack():
            recomputation.note_input(self.engine, record)
        is_parameter = record.is_parameter or sites.site(culprit.site).in_optimizer
        is_changed = record.version_moved() or (culprit.is_declared and not is_parameter)
        is_compared = not is_changed and _is_worth_comparing(record, copy, is_parameter, function)
        is_changed = is_changed or (is_compared and records.differs(record, copy, live))
        if (is_changed or not is_compared) and _is_exempt(self.engine, record, copy):
            return unpacked.tensor if unpacked else live
        if is_changed or record.was_rebound():
            if is_changed and is_parameter:
                self._report_stale(record)
            self.note_cure(record, is_parameter, is_checked=unpacked is None)
        elif (
            is_compared
            and not culprit.is_declared
            and record.strides is not None
            and records.can_compare(live)
        ):
            return live  # Backward may write a result into it, for the caller to read.
        return records.restored(record, copy)

    def note_cure(self, record: Record, is_parameter: bool, is_checked: bool) -> None:
        """is_checked says whether stock checks the version of this saved tensor."""
        culprit, has_moved = record.culprit(), record.version_moved()
        last = record.last_write() if has_moved else culprit.tick
        would_stop = is_checked and has_moved
        may_look = would_stop and recomputation.may_look_at_node(self.engine)
        node = internals.running_node() if may_look else None
        cure = Cure(
            record.storage,
            record.producer,
            internals.sequence_number(node) if node else -1,
            record.saved_at,
            culprit.tick if culprit.is_declared else record.saved_at,
            max(last, culprit.tick) if last else self.engine.now(),
            culprit.is_declared,
            is_parameter,
            _refusal(record, is_parameter),
        )
        recomputation.note_cure(self.engine, cure)
        if would_stop:
            live = record.live() if record.storage else None
            self.check_readers(cure, None if live is None else live.untyped_storage())

    def _report_stale(self, record: Record) -> None:
        if self.parameters == "allow":
            return
        culprit = record.culprit()
        number = culprit.site if culprit.site >= 0 else sites.here()
        if number < 0:
            number = record.saved_site
        if self.parameters == "warn" and number in self.warned:
            return
        cure, site = advice.PARAMETER, sites.site(number)
        if self.parameters == "raise":
            raise _refusal(record, True)(cure)
        when = f"at or after {place(site)}" if culprit.site >= 0 else "after the forward"
        warnings.warn_explicit(
            f"A parameter changed {when}, and backward is using its old value. That "
            "gradient is right for the forward that ran, but may not be the one you mean. "
            f"{cure} To keep it as it is, use protect(parameters='allow').",
            StaleParameterWarning,
            site.frame.filename if site.frame else "<unknown>",
            site.frame.lineno or 0 if site.frame else 0,
            registry=_shown,
        )
        self.warned.add(number)

    def after_forward(self, ctx: Any) -> None:
        if kept := ctx_attributes.pack(ctx, self):
            functions.surround_backward(ctx, functools.partial(self.with_old_attributes, kept))

    def is_attribute_lost(self, record: Record) -> bool:
        """Whether what a ctx keeps has been overwritten."""
        copy, live = record.copy(), record.live()
        if live is None or not records.can_compare(live):
            return False  # It has been given other memory, as by sharded training.
        if not record.requires_grad and sites.site(record.culprit().site).is_in_backward:
            return False  # A buffer that backwards share.
        return bool(record.loss() and record.version_moved()) or records.differs(record, copy, live)

    def _old_attribute(self, record: Record) -> Tensor | None:
        if not self.is_attribute_lost(record):
            return None
        recomputation.note_input(self.engine, record)
        return self.unpack(record)

    def with_old_attributes(
        self,
        kept: list[ctx_attributes.Attribute],
        ctx: Any,
        backward: Callable[..., Any],
        grads: Any,
    ) -> Any:
        kept = ctx_attributes.suspects(kept, self.engine)
        # Under diagnose(), what is packed has the record as an attribute.
        held = {
            k: getattr(p, "record", p) for attribute in kept for k, p in attribute.packed.items()
        }
        find = self.engine.unobserved(self._old_attribute)
        olds = {key: old for key, record in held.items() if (old := find(record)) is not None}
        for key in olds:
            if (
                held[key].requires_grad or any(key in a.dirty for a in kept)
            ) and torch.is_grad_enabled():
                raise _attribute_refusal(held[key], "has no history, which create_graph=True needs")
        versions = {key: internals.version_of(old) for key, old in olds.items()}
        with ctx_attributes.replacing(ctx, olds):
            results = backward(*grads)
        returned = {storage_of(t) for t in tensors_in(results)}
        for key, old in olds.items():
            if internals.version_of(old) != versions[key] and storage_of(old) not in returned:
                raise _attribute_refusal(held[key], "has been written by backward, in its place")
        return results


class Protector(Guard):
    """What :func:`protect` returns. The write and the backward may come after the block.

    Write ``with protect():`` around the forward, put ``@protect`` on a function, or call
    ``start()`` and later ``stop()``. It does nothing until then. ``copies`` lists what was copied.
    """

    _policy: Protection

    @property
    def copies(self) -> list[Copies]:
        """What has been copied so far, by line, with the most bytes first."""
        counts: Counter[str] = Counter()
        sizes: Counter[str] = Counter()
        found, log = {}, self._policy.copies
        watched = log.totals() if log else {}
        for number, (count, size) in (*self._policy.totals.items(), *watched.items()):
            site = sites.site(number)
            found[key := place(site)] = site
            counts[key] += count
            sizes[key] += size
        return [
            Copies(found[k].frame, counts[k], size, found[k].library)
            for k, size in sizes.most_common()
        ]


@overload
def protect(function: FunctionT, /) -> FunctionT: ...
@overload
def protect(*, parameters: Parameters = "warn") -> Protector: ...
def protect(function: Any = None, /, *, parameters: Parameters = "warn") -> Any:
    """Make backward see every tensor as it was when it was saved.

    Args:
        parameters: what to do when backward needs a parameter that has since changed:
            ``"warn"`` once per line, ``"allow"`` or ``"raise"``.

    A saved tensor is copied just before it is first overwritten. The write and the
    backward may come after the block. Use this as a context manager, as a decorator, or
    through ``start()`` and ``stop()``. Its ``copies`` lists what was copied, by line.

    >>> import torch
    >>> x = torch.zeros(2, requires_grad=True)
    >>> with protect():
    ...     y = x.sigmoid()
    >>> y.add_(1).sum().backward()
    >>> x.grad
    tensor([0.2500, 0.2500])
    """
    if parameters not in ("warn", "allow", "raise"):
        raise ValueError(
            f'protect: parameters must be "warn", "allow" or "raise", not {parameters!r}'
        )
    guard = Protector("protect", Protection(parameters))
    return guard if function is None else guard(function)
