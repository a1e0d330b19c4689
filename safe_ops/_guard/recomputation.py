"""Refuses a backward that recomputes from what has changed since its forward.

A checkpointed function runs again in backward, and reads whatever it closes over as that is then.
No saved-tensor hook sees those tensors, so no copy can cure them. The rules are:

1. If the engine saw the recomputation read a tensor that an op had written since the forward, the
   backward is refused at once.
2. The engine cannot be sure of a write that no schema declared, or of a refill that may have
   changed nothing. On the plain engine that is every write. Stock often stops such a backward by
   luck, at another layer that saved the same tensor. Once protect() has cured that layer, it must
   do the stopping itself. So a backward is refused if it both used the copy of an overwritten
   tensor and ran a recomputation that could have read the original.
3. A recomputation could have read the tensor if the tensor is older than its forward, the write
   came later, and the tensor is not one of its inputs, of which it gets the copy.
4. Where stock would have stopped at the cured tensor, the cure and the recomputation may also be
   in different backwards, in either order.
5. A recomputation that draws other random numbers than its forward did is refused at once.

For example, an optimizer steps between a checkpoint's forward and its backward. The layer after
the checkpoint gets its old weight back, but the checkpoint would read its own weights as they are.
"""

import bisect
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from .. import _torch as internals
from .._autograd import graph
from .._autograd.weak import SharedWeakValues
from .._saved import callers, sites
from .._saved.engine import Engine, Recomputation
from .._saved.records import Record
from . import errors
from .cured import Cure, history_of

_MOST_REMEMBERED = 32  # Beyond this, the oldest backwards are merged.


def _with_later_nodes(a: Recomputation, b: Recomputation) -> Recomputation:
    return a if a.next_node > b.next_node else b


class _Backward:
    """What rules 2 to 4 need to know of one backward."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.recomputations: set[Recomputation] = set()
        self.inputs: set[int] = set()  # The storages of the recomputations' inputs.
        self.cures: list[Cure] = []
        self.nodes_seen = self.ended = 0
        self.parameter: Cure | None = None  # The latest cure of a parameter.

    def check(self, cure: Cure, recomputation: Recomputation) -> None:
        if (
            cure.storage not in self.inputs
            and cure.producer < recomputation.next_node
            and recomputation.tick < cure.written_until
            and (recomputation.is_suspect or not cure.is_declared)
        ):
            raise cure.make_error(errors.recomputation_problem(cure.is_parameter, is_certain=False))

    def check_all(self, cures: Iterable[Cure]) -> None:
        every, cures = sorted(self.recomputations), list(cures)
        for chosen in (every, [each for each in every if each.is_suspect]):
            # Of the forwards before a write, the one with the latest node could read the most.
            widest = list(itertools.accumulate(chosen, _with_later_nodes))
            for cure in cures:
                if before := bisect.bisect(chosen, (cure.written_until,)):
                    self.check(cure, widest[before - 1])

    def finish(self) -> None:
        cures, self.cures, self.parameter = self.cures, [], None
        if not self.recomputations:
            return
        history, self.ended = history_of(self._engine), self._engine.now()
        self.check_all(cures)
        # One that ran under no guard has no date, and would seem older than every cure.
        self.recomputations = {each for each in self.recomputations if each.tick}
        self.check_all(history.cures)
        history.backwards += [self] if self.recomputations else []
        if len(history.backwards) > _MOST_REMEMBERED:
            oldest = history.backwards.pop(0)
            history.backwards[0].absorb(oldest)

    def absorb(self, earlier: "_Backward") -> None:
        ticks, nodes, suspicions, _ = zip(
            *self.recomputations, *earlier.recomputations, strict=True
        )
        self.recomputations = {Recomputation(min(ticks), max(nodes), any(suspicions))}
        self.inputs &= earlier.inputs


_running: SharedWeakValues[_Backward] = SharedWeakValues()


def _backward(engine: Engine, number: int | None = None) -> _Backward:
    current = internals.running_backward()
    number = current if number is None else number
    made = _Backward(engine)
    backward = _running.setdefault((engine, number), made) if number >= 0 else made
    if backward is made and number == current >= 0:
        internals.after_backward(made.finish)  # The engine holds this until it ends.
    return backward


def judge(engine: Engine, recomputation: Recomputation, stale: Any, number: int | None) -> None:
    """With its first argument, an engine's ``Judge``.

    A parameter is judged at once, before a wrong gradient reaches it. Other tensors wait for the
    end of the backward, by when every recomputation has asked for its inputs.
    """
    if stale and stale.is_certain:
        raise errors.stale_read(sites.site(stale.site), stale.shape, stale.is_parameter)
    if recomputation.redrawn is not None:
        raise errors.redrawn(sites.site(recomputation.redrawn))
    backward = _backward(engine, number)
    backward.recomputations.add(recomputation)
    if backward.parameter:
        backward.check(backward.parameter, recomputation)


def note_cure(engine: Engine, cure: Cure) -> None:
    backward = _backward(engine)
    backward.cures.append(cure)
    if cure.is_parameter:
        backward.parameter = cure


def check_earlier_backwards(engine: Engine, cure: Cure) -> None:
    """Apply rule 4 to a cure without which stock would have stopped."""
    for backward in list(history_of(engine).backwards):
        if cure.written_from < backward.ended:
            backward.check_all([cure])


def note_input(engine: Engine, record: Record) -> None:
    """A recomputation gets this record's copy, and so cannot be misled by the original."""
    _backward(engine).inputs.add(record.storage)


def may_look_at_node(engine: Engine) -> bool:
    """Only so many nodes of one backward may be shown to Python: see running_node()."""
    backward = _backward(engine)
    backward.nodes_seen += 1
    return backward.nodes_seen <= graph.MOST_SHOWN


class ForeignBlock:
    """One ``with`` block of saved-tensor hooks that are not ours, such as a checkpoint's."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self.has_recomputed = engine, False
        engine.date_writes()
        self._started = self._ended = engine.now()
        self._next_node = internals.next_sequence_number()

    def end(self) -> None:
        self._ended = self._engine.now()

    def unpack(
        self, hook: Callable[[Any], Tensor], packed: Any
    ) -> tuple[Tensor, Callable[[], None]]:
        """The hook's tensor, and a function that judges any forward work that the hook did."""
        before = internals.next_sequence_number()
        tensor, is_suspect, stale, redrawn = self._engine.run_foreign_unpack(
            lambda: callers.call_foreign_unpack(hook, packed), self._ended, self._next_node
        )
        if internals.next_sequence_number() == before:
            return tensor, lambda: None
        self.has_recomputed = True
        recomputation = Recomputation(self._started, self._next_node, is_suspect, redrawn)
        return tensor, lambda: judge(self._engine, recomputation, stale, None)
