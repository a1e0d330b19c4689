"""Gives the caller of a module with backward hooks an output that it may write.

That output has the hook's node in its history, so the same values now go by two names with two
histories. A write through one name does not enter the history of the other. Backward therefore
refuses if the other name was used after the write.
"""

import re
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ... import _torch as internals
from ..._autograd import graph
from ..._autograd.graph import OwnHook
from ..._autograd.tensors import storage_of, strided_copy, tensors_in
from ..._saved import sites
from .. import errors
from ..errors import InplaceError

# The nodes of the ops that return a view of their input.
_VIEW_NODES = re.compile(
    "(Alias|AsStrided|Diagonal|Expand|Permute|ReshapeAlias|Select|Slice|Split|SplitWithSizes|Squeeze"
    "|T|Transpose|Unbind|Unfold|UnsafeSplit|UnsafeView|Unsqueeze|View)Backward[012]"
)


def refusal(site: int, problem: str) -> InplaceError:
    place = errors.place(sites.site(site))
    return InplaceError(
        f"safe_ops: a tensor beside the backward hook of the module called at {place} is a view "
        f"and is being modified inplace, {problem}. "
        "Write out of place (inplace=False, x = x + ...).",
        kind="hooked_output",
        fault_line=place,
    )


def _still_in_use(site: int) -> InplaceError:
    return refusal(site, "while another name for it is still in use")


class Divergence:
    """Refuses a backward if a tensor was written while another name for its values was in use.

    A name is in use for as long as it lives, unless is_used_later can tell better.
    """

    def __init__(
        self,
        is_written: Callable[[], bool],
        names: list[Tensor],
        node: Any,
        is_used_later: Callable[[], bool | None] = lambda: None,
        refuse: Callable[[int], InplaceError] = _still_in_use,
    ) -> None:
        self._is_written, self._site, self._refuse = is_written, sites.here(), refuse
        self._is_used_later = is_used_later
        self._was_written_first: bool | None = None  # Before one of the names died.
        self._names = [weakref.ref(name, self._on_death) for name in names]
        node.register_prehook(OwnHook(self._check))

    def _on_death(self, _: Any) -> None:
        if self._was_written_first is None:
            self._was_written_first = self._is_written()
            self._is_written = bool  # What it holds may go.

    def _check(self, *_: Any) -> None:
        overlaps = (
            self._is_written() if self._was_written_first is None else self._was_written_first
        )
        if overlaps and self._is_used_later() is not False:
            raise self._refuse(self._site)


class _LaterUse:
    """Whether an op took either name with its old history, after the first write to the memory."""

    def __init__(self, policy: Any, original: Tensor) -> None:
        self._first_node_after_write = policy.engine.follow_first_write(original, policy.copies)
        self.hook_node = -1  # The sequence number of the node that joins the two names.

    def __call__(self) -> bool | None:
        first = self._first_node_after_write()
        if first is None or not (running := graph.running()):
            return None
        found = list(running.users.get(internals.running_node(), ()))
        for node in found:  # This goes on through those that it adds.
            if _VIEW_NODES.fullmatch(node.name()) or self._joins_names(node):
                found += running.users.get(node, ())
        return any(internals.sequence_number(node) >= first for node in found)

    def _joins_names(self, node: Any) -> bool:
        is_early = internals.sequence_number(node) <= self.hook_node
        return is_early and internals.is_hook_function(internals.function_of(node))


def give(
    policy: Any,
    module: Any,
    lenders: dict[int, Tensor],
    set_up: Callable[[Callable[[Tensor], Tensor]], Any],
) -> Any:
    """Set up the hooks on a module's result.

    Args:
        lenders: the module's inputs, by their storages.
        set_up: stock's set-up, given a function that replaces each output.
    """
    has_forward_hooks = internals.has_forward_hooks(module, or_global=True)
    uses: list[_LaterUse] = []

    def replace(output: Tensor) -> Tensor:
        if not storage_of(output) or internals.base_of(output).is_leaf or 0 in output.stride():
            return output
        lender = lenders.get(storage_of(output))
        original = internals.base_of(output if lender is None else lender)
        if not has_forward_hooks:
            own = output.detach()
            uses.append(_LaterUse(policy, original))
            Divergence(
                internals.watch_version(original), [original, own], original.grad_fn, uses[-1]
            )
        else:  # A forward hook keeps an output in order to see it as it was.
            own, state = strided_copy(output), tensors_in(list(vars(module).values()))
            if lender is not None or any(storage_of(t) == storage_of(output) for t in state):
                Divergence(internals.watch_version(own), [original], original.grad_fn)
                Divergence(internals.watch_version(original), [own], original.grad_fn)
        return policy.note_cured(own, "hooked_output")

    result = set_up(replace)
    nodes = (t.grad_fn for t in tensors_in(result) if t.grad_fn is not None)
    for use, node in zip(uses, nodes, strict=False):
        use.hook_node = internals.sequence_number(node)
    return result
