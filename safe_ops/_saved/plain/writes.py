"""A dispatch mode that logs each op's writes, for ``diagnose()`` on the plain engine."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch as internals
from ..._autograd.tensors import storage_of
from ..._torch import hooks
from .. import records, sites
from ..records import Culprit, Record


@functools.cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    # Batch norm updates its running statistics without declaring it.
    return [
        (place, name)
        for place, (name, is_written) in enumerate(internals.arguments_of(op))
        if is_written or name in ("running_mean", "running_var")
    ]


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    written = []
    for place, name in _written_arguments(op):
        value = args[place] if place < len(args) else kwargs.get(name)
        values = value if isinstance(value, list | tuple) else [value]
        written += [tensor for tensor in values if isinstance(tensor, Tensor)]
    return written


class _Write(NamedTuple):
    culprit: Culprit
    alias: Tensor
    version: int  # Before the write.
    changes: bool


class Link:
    """A place in a storage's chain of writes. The last is blank, and awaits the next."""

    def __init__(self) -> None:
        self.write: _Write | None = None
        self.next: Link | None = None

    def culprit(self, record: Any) -> Culprit:
        """The first write from here on that changed the record, or moved its version."""
        live, link = record.live(), self
        damage = _damage(record)
        while link.write and link.next:
            culprit, alias, version, changes = link.write
            current = internals.version_of(alias)
            if version == record.version != current == internals.version_of(live):
                return culprit
            if changes and (
                damage is None or alias.dtype != live.dtype or _part(damage, alias).any()
            ):
                return culprit
            link = link.next
        return Culprit()


def _part(flags: Tensor, tensor: Tensor) -> Tensor:
    return flags.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _damage(record: Any) -> Tensor | None:
    """A flag for each element of the storage: whether the record has lost it."""
    live = record.live()
    if not record.storage or 0 in live.stride() or not live.untyped_storage().nbytes():
        return None
    flags = live.new_zeros(live.untyped_storage().nbytes() // live.itemsize, dtype=torch.bool)
    _part(flags, live).copy_(~live.isclose(record.copy(), 0, 0, equal_nan=True))
    return flags


def _key(tensor: Tensor) -> int:
    return storage_of(tensor) or id(tensor)


class WriteLog:
    """Records hold a chain from where they were saved, so what none needs is freed."""

    def __init__(self, now: Callable[[], int]) -> None:
        self._now = now
        self._tails: weakref.WeakValueDictionary[int, Link] = weakref.WeakValueDictionary()
        self.last_op = ""

    def start(self) -> Callable[[], None]:
        hooks.DISPATCH_MODE.install(mode := _WriteMode(self))
        return functools.partial(internals.leave_dispatch_mode, mode)

    def follow(self, tensor: Tensor) -> Callable[[Record], Culprit]:
        link = self._tails.setdefault(_key(tensor), Link())

        def culprit(record: Record) -> Culprit:
            with internals.outside_dispatch_modes(record.live()):
                return link.culprit(record)

        return culprit

    def run(self, op: Any, written: list[Tensor], args: Any, kwargs: Any) -> Any:
        self.last_op = op.name()
        pending = [
            (_key(t), internals.alias_in_dispatch_mode(t), internals.version_of(t))
            for t in written
            if _key(t) in self._tails and not t.is_inference()
        ]
        is_readable = [storage_of(t) and t.untyped_storage().nbytes() for _, t, _ in pending]
        before = [
            t.clone() if ok else None for (_, t, _), ok in zip(pending, is_readable, strict=True)
        ]
        with internals.inner_version_bumps(op):
            result = op(*args, **kwargs)
        for (key, alias, version), old in zip(pending, before, strict=True):
            if link := self._tails.get(key):
                culprit = Culprit(sites.of_write(), self._now(), True)
                changes = old is None or not records.are_identical(old, alias)
                link.write, link.next = _Write(culprit, alias, version, changes), Link()
                self._tails[key] = link.next
        return result


class _WriteMode(internals.DispatchMode):
    def __init__(self, log: WriteLog) -> None:
        super().__init__()
        self._log = log

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        written = written_by(func, args, kwargs)
        return self._log.run(func, written, args, kwargs) if written else func(*args, **kwargs)
