"""A saved tensor that ``recompute()`` lets go of. It is the twin of csrc/saved/dropped.h."""

import weakref
from typing import Any

import torch
from torch import Tensor

from ... import _torch as internals
from ..._autograd.stand_ins import overwritten
from ..cheap_ops import LIMITS
from . import settings
from .contents import Contents, Operand, Region, bytes_of, stream_of


class _Planner:
    """Finds what a tensor is to be rebuilt from, and through."""

    def __init__(self, size: int, stream: Any) -> None:
        self.sources: list[Contents] = []
        self.steps: list[Contents] = []
        self.moved = self.added = 0  # The latter counts what only this plan would keep.
        self._size, self._stream, self._tried = size, stream, 0

    def through_recipe(self, contents: Contents) -> bool:
        recipe, self._tried = contents.recipe, self._tried + 1
        if not recipe or recipe.stream != self._stream or self._tried > LIMITS.most_steps:
            return False
        self.moved += recipe.moved
        self.steps.append(contents)
        operands = (operand.contents for operand in recipe.call.operands)
        return self.moved <= LIMITS.most_moved * self._size and all(map(self._reach, operands))

    def _reach(self, contents: Contents) -> bool:
        if contents in self.steps or contents in self.sources:
            return True
        is_free = contents.is_kept or contents.bytes * LIMITS.small <= self._size
        is_alive = contents.held() is not None or contents.memory() is not None
        if contents.held() is None and not (is_alive and is_free):
            sources, steps, moved, added = (
                len(self.sources),
                len(self.steps),
                self.moved,
                self.added,
            )
            if self.through_recipe(contents) and (
                not is_alive or self.added - added < contents.bytes
            ):
                return True
            del self.sources[sources:], self.steps[steps:]
            self.moved, self.added = moved, added + contents.bytes
        if is_alive:
            self.sources.append(contents)
        return is_alive


def _is_awaited(contents: Contents) -> bool:
    backward = internals.running_backward()
    return backward >= 0 and any(saver.unpacked_in != backward for saver in contents.savers)


def _forget(reference: "weakref.ref[Contents]") -> None:
    if contents := reference():
        contents.rebuilt = None


def _argument(value: Any, made: dict[Contents, Tensor]) -> Any:
    if isinstance(value, Operand):
        return value.region.view(_rebuild(value.contents, made))
    return [_argument(item, made) for item in value] if isinstance(value, list) else value


def _rebuild(contents: Contents, made: dict[Contents, Tensor]) -> Tensor:
    if held := contents.held():
        return held.memory
    memory = made.get(contents, contents.rebuilt)
    if memory is not None:
        return memory
    call, result, _, _, as_in_forward = contents.recipe  # type: ignore[misc]
    args, kwargs = (
        _argument(call.args, made),
        {k: _argument(v, made) for k, v in call.kwargs.items()},
    )
    with settings.under(as_in_forward):
        out = call.op(*args, **kwargs)
    out = out[0] if isinstance(out, tuple) else out
    if Region.of(out) != result:  # An op that had worked in place.
        out = out.new_empty_strided(result.shape, result.strides, dtype=result.dtype).copy_(out)
    memory = made[contents] = bytes_of(out)
    if _is_awaited(contents):  # A backward may end before it has asked for all.
        contents.rebuilt, reference = memory, weakref.ref(contents)
        internals.after_backward(lambda: _forget(reference))
    return memory


class Dropped:
    def __init__(self, contents: Contents, tensor: Tensor, sources: list[Contents]) -> None:
        self._contents, self._region, self._device = contents, Region.of(tensor), tensor.device.type
        self._sources = [source.hold() for source in sources]
        self.unpacked_in = -1
        self._is_overwritten = internals.watch_version(tensor)
        contents.savers.add(self)

    @staticmethod
    def attempt(contents: Contents | None, tensor: Tensor) -> "Dropped | None":
        """None if it must be kept, which later tensors may then count on."""
        if contents is None or contents.is_kept:
            return None
        plan, recipe = _Planner(contents.bytes, stream_of(tensor)), contents.recipe
        # The pieces of a concatenation are kept for its sake, since the next may share them.
        is_join = recipe and len(recipe.call.operands) > 1 and recipe.moved <= 2 * contents.bytes
        can = (
            contents.held() is None
            and tensor.nbytes * LIMITS.most_parts >= contents.bytes
            and plan.through_recipe(contents)
        )
        if not can or plan.added * (1 if is_join else 2) > contents.bytes:
            contents.is_kept = True
            if not contents.is_planned:
                contents.recipe, contents.depth = None, 0
            return None
        for step in plan.steps:
            step.is_planned = True
        return Dropped(contents, tensor, plan.sources)

    def __call__(self) -> Tensor:
        contents, self.unpacked_in = self._contents, internals.running_backward()
        with (
            torch.no_grad(),
            torch.autocast(self._device, enabled=False),
            internals.outside_dispatch_modes(),
        ):
            memory = _rebuild(contents, {})
            if not _is_awaited(contents):
                contents.rebuilt = None
            if memory is contents.rebuilt or contents.held():  # A backward may write to it.
                memory = memory.clone()
            return self._region.view(memory)

    def storages(self) -> list[tuple[int, int]]:
        return [(held.key, len(held.memory)) for held in self._sources if held.key]

    def check(self) -> None:
        """Keep stock's check. A reader that has none of its own may be relying on it."""
        if self._is_overwritten():
            raise overwritten(self._region.dtype, self._region.shape, "is at a later version")

    def allow_overwrite(self) -> None:
        """It needs nothing of the memory that it had."""
        was_overwritten = self._is_overwritten()
        self._is_overwritten = lambda: was_overwritten
