"""Explains the errors that stock raises itself. Its words tell which one it is."""

import linecache
import re
from collections.abc import Sequence
from traceback import walk_tb
from typing import Any

from torch import Tensor, nn

from ... import _torch as internals
from ..._saved import sites
from .. import advice, errors
from ..errors import InplaceError, quote
from . import calls, second_backward, variables
from .names import Callers

_KINDS = {
    "Trying to backward through the graph a second time": "carried_graph",
    "leaf Variable that requires grad": "leaf",
    "Inference tensors cannot be saved for backward": "inference_tensor",
    "Inplace update to inference tensor": "inference_tensor",
    "A view was created in": "forbidden_view",
    " is a view and i": "forbidden_view",
    "torch.utils.checkpoint: ": "recomputation",
    "not found in storage": "recomputation",  # Selective checkpointing's.
}
_OVERLAP = "more than one element of the written-to tensor"
_FREED = "storage of size 0", "its data is not allocated"
hooked = calls.Notes()  # True for what a module with backward hooks has been given, or returned.


def kind_of(error: BaseException) -> str | None:
    if not isinstance(error, RuntimeError) or isinstance(error, InplaceError):
        return None
    return next((kind for words, kind in _KINDS.items() if words in str(error)), None)


def headline(error: BaseException) -> str:
    """Stock's first two sentences. The rest is its advice, which can be read in the cause."""
    return " ".join(re.split(r"(?<=\.)\s(?=[A-Z])", str(error).strip().partition("\n")[0])[:2])


def build(
    words: str,
    kind: str,
    facts: list[str],
    cure: str,
    written: int = -1,
    *,
    also: Sequence[int] = (),
    tensor: Tensor | None = None,
    stock: Any = RuntimeError,
) -> InplaceError:
    """also has the other sites that the facts name, in case the write's is not known."""
    names = Callers().names(tensor)
    if names.layer:
        facts = [*facts, f"  Inside: {names.layer}"]
    if tensor is not None and not tensor.is_nested:
        facts = [*facts, errors.describe(names.tensor, names.shape or tensor.shape)]
    message = errors.compose(words, facts, kind, cure)
    frame = sites.site(written).frame
    return errors.error_class(stock)(
        message,
        frame,
        None,
        kind,
        name=names.tensor,
        module=names.module,
        fault_line=errors.first_known(written, *also),
    )


def explain(
    error: RuntimeError,
    site: int,
    inputs: list[Tensor],
    is_backward: bool,
    lost_hook: int,  # The site of the latest write that has dropped a hook, or -1.
    reentrant: int,  # That of the latest reentrant checkpoint to have run again, or -1.
) -> InplaceError | None:
    """For the error of a call at this site. Its inputs are not always known."""
    kind, words = kind_of(error), headline(error)
    if kind == "carried_graph":
        facts, cure, at_fault = second_backward.explain(
            site, inputs if is_backward else [], reentrant
        )
        return build(words, kind, facts, cure, at_fault, also=[site])
    if kind == "inference_tensor":
        return _inference(words, site, inputs or _named_where_raised(error))
    if kind == "leaf":
        leaf = next((t for t in inputs if t.requires_grad and internals.base_of(t).is_leaf), None)
        is_trained = any(t.requires_grad and t is not leaf for t in inputs)
        is_weight = leaf is None or isinstance(internals.base_of(leaf), nn.Parameter)
        cure = advice.LEAF_FROM_TRAINED if is_trained else advice.LEAF
        cure = cure.format(leaf="the weight" if is_weight else "that tensor")
        return build(words, kind, quote("Written at", site), cure, site, tensor=leaf)
    if kind == "forbidden_view":
        return _view(str(error), words, site, inputs)
    if is_backward and _OVERLAP in str(error):
        written = sites.raised_at(error.__traceback__)
        return build(
            words, "backward_write", quote("Written at", written), advice.BACKWARD_WRITE, written
        )
    if is_backward and lost_hook >= 0 and any(phrase in str(error) for phrase in _FREED):
        facts = [
            *quote("A view with a hook was written at", lost_hook),
            *quote("Its weights were missed by the backward at", site)[:1],
        ]
        cure = advice.joined(advice.LOST_HOOK, advice.OUT_OF_PLACE)
        return build(words, "hooked_output", facts, cure, lost_hook)
    return None


def _view(message: str, words: str, site: int, inputs: list[Tensor]) -> InplaceError:
    view = next(filter(internals.is_restricted_view, inputs), None)
    is_hooked = "BackwardHookFunction" in message or (view is not None and hooked.get(view))
    facts, written = quote("Written at", site), site
    if "another view of its base" in message:  # Stock objects only when the view is used.
        written = -1 if view is None else calls.writes.get(view, calls.Event()).site
        facts = [
            *quote("Written at", written),
            *quote("A view of that memory is then used at", site),
        ]
    if message.startswith("A view was created in"):
        kind, cure = "forbidden_view", advice.NO_GRAD_VIEW
    else:  # protect() gives no copy in the place of a weight.
        is_leaf = view is not None and internals.base_of(view).is_leaf
        kind, first = (
            ("hooked_output", advice.HOOKED) if is_hooked else ("forbidden_view", advice.VIEW)
        )
        cure = advice.joined(
            first, not is_leaf and advice.OUT_OF_PLACE, not is_leaf and advice.PROTECT
        )
    return build(words, kind, facts, cure, written, also=[site], tensor=view)


def _named_where_raised(error: BaseException) -> list[Tensor]:
    """The tensors that the failing line names. It may have run on a thread that we did not see."""
    places = [place for place in walk_tb(error.__traceback__) if sites.is_outside_torch(place[0])]
    for frame, line in places[-1:]:
        words = re.findall(r"\w+", linecache.getline(frame.f_code.co_filename, line))
        named = variables.reachable(
            [p for p in variables.names_in(frame) if p[0] in words], variables.FAR
        )
        return [
            value
            for variable, value in named
            if issubclass(type(value), Tensor)
            and set(re.findall(r"\.(\w+)", variable.name)) <= set(words)
        ]
    return []


def _inference(words: str, site: int, inputs: list[Tensor]) -> InplaceError:
    tensor = next((t for t in inputs if t.is_inference()), None)
    alive = set(calls.made_in_inference.values())
    only = alive.pop() if len(alive) == 1 else -1
    made = only if tensor is None else calls.made_in_inference.get(tensor, -1)
    facts = [*quote("Made in inference mode at", made), *quote("Used in training at", site)]
    is_trained = tensor is not None and internals.base_of(tensor).requires_grad
    cure = advice.INFERENCE_WEIGHT if is_trained else advice.INFERENCE
    return build(words, "inference_tensor", facts, cure, made, also=[site], tensor=tensor)
