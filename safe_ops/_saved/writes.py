"""A dispatch mode that sees each op's writes, for ``diagnose()``.

The barrier fires once, and a kernel that only reads can use it up. This does not.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import _torch_internals as internals


@functools.cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    arguments = list(internals.arguments_of(op))
    # Batch norm updates its running statistics without declaring it.
    updates = "batch_norm" in str(op) and "backward" not in str(op)
    return [
        (place, name)
        for place, (name, is_written) in enumerate(arguments)
        if is_written or (updates and name in ("running_mean", "running_var"))
    ]


class WriteMode(internals.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, before_write: Callable[[str, list[Tensor]], None]) -> None:
        super().__init__()
        self._before_write = before_write

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        written = []
        for place, name in _written_arguments(func):
            value = args[place] if place < len(args) else kwargs.get(name)
            values = value if isinstance(value, list | tuple) else [value]
            written += [tensor for tensor in values if isinstance(tensor, Tensor)]
        if not written:
            return func(*args, **kwargs)
        self._before_write(func.__name__.partition(".")[0], written)
        with internals.inner_version_bumps(func):
            return func(*args, **kwargs)
