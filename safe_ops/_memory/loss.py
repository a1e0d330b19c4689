"""``cross_entropy`` inside ``recompute()``, which keeps the logits and nothing else of their size.

Stock keeps the log-probabilities, and its backward makes two more such tensors. But rows are
independent, so stock's own kernels can run on a few rows at a time, and give the same bits. Each
row's terms are then reduced in one call, in stock's order.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import _torch as internals
from .._autograd.functions import OwnFunction
from .._ops.routing import Route, is_recording, route
from .._saved import stack

_REDUCTIONS = "none", "mean", "sum"
# On a CPU a chunk should stay in cache. On a GPU each costs several launches.
FEWEST_BYTES = {"cpu": 2 << 20, "cuda": 32 << 20}
_CPU_CHUNK_BYTES = 1 << 20
_FEWEST_CHUNKS = 16


def _chunks(logits: Tensor) -> list[slice]:
    """None has a single row, since stock would sum that in another order."""
    rows = len(logits)
    if logits.is_cpu:
        step = min(_CPU_CHUNK_BYTES * rows // logits.nbytes, rows // _FEWEST_CHUNKS)
        step = max(step, 2, torch.get_num_threads())
    else:  # A row's alignment can decide which kernel runs.
        step = (rows // _FEWEST_CHUNKS // 32 + 1) * 32
    starts = range(0, max(rows - 1, 1), step)
    return [slice(*ends) for ends in zip(starts, [*starts[1:], rows], strict=True)]


class _Copy:
    """Stands in where the engine cannot hold the logits themselves."""

    __slots__ = ("_logits",)  # A guard need not look in here.

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits.clone()

    def take(self, is_last: bool) -> Tensor:
        return self._logits if is_last else self._logits.clone()


def _spread(like: Tensor, places: Tensor, weight: Tensor | None, grads: list[Any]) -> Tensor:
    """The gradient of some log-probabilities, added up in the order of stock's graph."""
    for_picked, for_total, whole = grads
    terms = [whole]
    if for_total is not None:
        terms.append(for_total[:, None] if weight is None else for_total[:, None] * weight)
    if for_picked is not None:
        terms.append(for_picked.new_zeros(like.shape).scatter_(1, places, for_picked))
    first, *others = (term for term in terms if term is not None)
    return sum(others, first).expand_as(like)


class ChunkedLogSoftmax(OwnFunction):
    """Gives each row's log-probability of its target, and for label smoothing the row's total.

    A third output stands for all the log-probabilities in a second derivative. It has no memory.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, places: Tensor, options: tuple[Any, ...]) -> Any:
        hold, target, weight, smooths = options
        picked = logits.new_empty(places.shape)
        total = logits.new_empty(len(logits)) if smooths else None
        for rows in _chunks(logits):
            chunk = logits[rows].log_softmax(1)
            picked[rows] = chunk.gather(1, places[rows])
            if total is not None:
                total[rows] = (chunk if weight is None else chunk * weight).sum(1)
        stand_in = logits.new_zeros(()).expand_as(logits)
        # Stock does not save the logits, so they may be overwritten. It does check the others.
        ctx.logits = hold(logits) or _Copy(logits)
        ctx.save_for_backward(places, weight, stand_in, target)
        ctx.set_materialize_grads(False)
        return picked, total, stand_in

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        places, weight, stand_in, _ = ctx.saved_tensors
        given = [grad for grad in grads if grad is not None]
        if not given:
            return None, None, None
        if ctx.logits is None:
            raise RuntimeError("cross_entropy: a backward that failed has used up the logits.")
        is_last = not internals.backward_keeps_graph()
        logits, ctx.logits = ctx.logits.take(is_last), None if is_last else ctx.logits
        if torch.is_grad_enabled() or route(*given) is not Route.EAGER:
            whole = logits.log_softmax(1) + stand_in
            grad = _spread(whole, places, weight, list(grads))
            return internals.log_softmax_backward(grad, whole), None, None
        for rows in _chunks(logits):
            chunk = logits[rows].log_softmax(1)
            grad = _spread(
                chunk, places[rows], weight, [g if g is None else g[rows] for g in grads]
            )
            internals.log_softmax_backward(grad, chunk, out=logits[rows])
        return logits, None, None


def _takes(logits: Tensor, target: Tensor, weight: Tensor | None, smoothing: float) -> bool:
    tensors = [logits, target] if weight is None else [logits, target, weight]
    if not is_recording(logits) or route(*tensors) is not Route.EAGER or logits.dim() != 2:
        return False
    if logits.nbytes < FEWEST_BYTES[logits.device.type] or len(_chunks(logits)) < 4:
        return False
    if target.dtype != torch.int64 or target.shape != logits.shape[:1]:
        return False
    if weight is not None and (
        weight.requires_grad or (weight.dtype, weight.shape) != (logits.dtype, logits.shape[1:])
    ):
        return False
    # Autocast would treat the inner ops otherwise. A GPU's row sums depend on the number of rows.
    is_cast = logits.itemsize == 2 and torch.is_autocast_enabled(logits.device.type)
    is_alike = logits.is_contiguous() and all(t.device == logits.device for t in tensors)
    return is_alike and not is_cast and 0 <= smoothing <= (1 if logits.is_cpu else 0)


def _picked_loss(
    picked: Tensor, places: Tensor, ignored: Tensor, weight: Tensor | None, reduction: str
) -> Tensor:
    """Stock's ``nll_loss``, on a table that has only the columns which it must tell apart."""
    columns = torch.zeros_like(places)
    if weight is not None:
        classes, columns = places.unique(return_inverse=True)
        picked = picked.new_zeros(len(places), len(classes)).scatter_(1, columns[:, None], picked)
        weight = weight[classes]
    return F.nll_loss(picked, columns.masked_fill(ignored, -1), weight, None, -1, None, reduction)


def cross_entropy(
    stock: Callable[[], Tensor],
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Tensor:
    """The kernel of ``aten::cross_entropy_loss``."""
    dropper = stack.dropper() if internals.running_backward() < 0 else None
    if dropper is None or not _takes(logits, target, weight, smoothing):
        return stock()
    ignored = target == ignore_index
    places, classes = target.masked_fill(ignored, 0), logits.size(1)
    if logits.is_cpu and ((places < 0) | (places >= classes)).any():
        return stock()  # For its error. On a GPU, gather fails as stock's kernel does.
    options = dropper.hold, target, weight, smoothing > 0
    picked, total, _ = ChunkedLogSoftmax.apply(logits, places[:, None], options)
    loss = _picked_loss(picked, places, ignored, weight, _REDUCTIONS[reduction])
    if total is None:
        return loss
    smooth = (-total).masked_fill(ignored, 0.0)
    if _REDUCTIONS[reduction] == "mean":
        smooth = smooth.sum() / ((~ignored) if weight is None else weight[target[~ignored]]).sum()
    elif _REDUCTIONS[reduction] == "sum":
        smooth = smooth.sum()
    return (1 - smoothing) * loss + smooth * (smoothing / classes)
