"""The ops of csrc/ops/node.h, which run the ordinary eager call with no Python on the way.

For any call that is not plainly in order, each writes nothing and returns None. Dynamo
cannot trace them.
"""

import functools
from collections.abc import Callable
from typing import Any

from .. import _torch as internals
from .._autograd import reader_hooks, readers
from .._autograd.producers import copy_for_producer
from .._kernels import native
from .._kernels.formulas import FORMULAS


@functools.cache
def connect(extension: Any) -> None:
    global ops
    reader_hooks.install()
    extension.connect_readers(readers.judge)
    for row in FORMULAS.values():
        extension.describe_stock(row.name, *row.saves, row.result, row.follows_grad)
    ops = extension


def before_write(input: Any) -> None:
    """Call this before asking for an op in place."""
    if ops.may_be_saved(input):
        copy_for_producer(input)
        producer: Any = internals.base_of(input).grad_fn
        names = internals.slot_names(producer.__class__)
        ops.describe_producer(input, bool(names), "result" in names)


def _decline(*_: Any) -> None:
    return None


class _Unconnected:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        if native.loaded() is None:
            return _decline
        connect(native.loaded())
        return getattr(ops, name)


ops: Any = _Unconnected()
