"""``cross_entropy`` inside ``recompute()``, which keeps the logits and nothing else of their size.

Stock keeps the log-probabilities, and its backward makes two more such tensors. But rows are
independent, so stock's own kernels can run on a few rows at a time, and give the same bits. Each
row's terms are then reduced in one call, in stock's order.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ... import _torch as internals
from ..._autograd.functions import OwnFunction
from ..._ops.routing import Route, route
from .large import CPU_PIECE_BYTES, FEWEST_PIECES, Held, dropper_for

_REDUCTIONS = "none", "mean", "sum"
_FEWEST_ROW_BYTES = 256  # What is kept for each row would outweigh a shorter one.


def _chunks(logits: Tensor) -> list[slice]:
    """None has a single row, since stock would sum that in another order."""
    rows = len(logits)
    if logits.is_cpu:
        step = min(CPU_PIECE_BYTES * rows // logits.nbytes, rows // FEWEST_PIECES)
        step = max(step, 2, torch.get_num_threads())
    else:  # A row's alignment can decide which kernel runs.
        step = (rows // FEWEST_PIECES // 32 + 1) * 32
    starts = range(0, max(rows - 1, 1), step)
    return [slice(*ends) for ends in zip(starts, [*starts[1:], rows], strict=True)]


def _log_softmax(logits: Tensor) -> Tensor:
    """Stock's ``cross_entropy`` names the type too, which keeps CUDA's autocast from widening."""
    return logits.log_softmax(1, dtype=logits.dtype)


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
        dropper, target, weight, smooths = options
        picked = logits.new_empty(places.shape)
        total = logits.new_empty(len(logits)) if smooths else None
        for rows in _chunks(logits):
            chunk = _log_softmax(logits[rows])
            picked[rows] = chunk.gather(1, places[rows])
            if total is not None:
                total[rows] = (chunk if weight is None else chunk * weight).sum(1)
        stand_in = logits.new_zeros(()).expand_as(logits)
        # Stock does not save the logits, so they may be overwritten. It does check the others.
        ctx.logits, ctx.whole = Held(dropper, logits), None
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
        if ctx.whole is not None or torch.is_grad_enabled() or route(*given) is not Route.EAGER:
            # From here on it keeps what stock keeps, in the place of the logits.
            if ctx.whole is None:
                ctx.whole, ctx.logits = _log_softmax(ctx.logits.take()), None
            whole = ctx.whole.data.add_(stand_in)  # That alias has a version counter of its own.
            if not internals.backward_keeps_graph():
                ctx.whole = None
            grad = _spread(whole, places, weight, list(grads))
            return internals.log_softmax_backward(grad, whole), None, None
        logits = ctx.logits.take()
        for rows in _chunks(logits):
            chunk = _log_softmax(logits[rows])
            grad = _spread(
                chunk, places[rows], weight, [g if g is None else g[rows] for g in grads]
            )
            internals.log_softmax_backward(grad, chunk, out=logits[rows])
        return logits, None, None


def _takes(logits: Tensor, target: Tensor, weight: Tensor | None, smoothing: float) -> bool:
    if logits.dim() != 2 or not (logits.is_contiguous() and logits.requires_grad):
        return False
    # Holding a part of a tensor would hold all of it.
    is_most = 8 * logits.nbytes >= 7 * logits.untyped_storage().nbytes()
    if not is_most or logits.nbytes < _FEWEST_ROW_BYTES * len(logits) or len(_chunks(logits)) < 4:
        return False
    if target.dtype != torch.int64 or target.shape != logits.shape[:1]:
        return False
    if weight is not None and (
        weight.requires_grad or (weight.dtype, weight.shape) != (logits.dtype, logits.shape[1:])
    ):
        return False
    if weight is not None and not (logits.is_cpu and _weighs_as_stock(logits.dtype)):
        return False
    # A GPU's row sums depend on the number of rows.
    return 0 <= smoothing <= (1 if logits.is_cpu else 0)


def _picked_loss(
    picked: Tensor, places: Tensor, ignored: Tensor, weight: Tensor | None, reduction: str
) -> Tensor:
    """Stock's ``nll_loss``, in stock's order, on a table of one column."""
    columns = torch.zeros_like(places).masked_fill_(ignored, -1)
    reduced = functools.partial(F.nll_loss, target=columns, ignore_index=-1)
    if weight is None:
        return reduced(picked, reduction=reduction)
    weights = weight[places].masked_fill_(ignored, 0)[:, None]
    if reduction != "mean":
        return reduced(picked * weights, reduction=reduction)
    return reduced(picked * weights, reduction="sum") / reduced(-weights, reduction="sum")


@functools.cache
def _weighs_as_stock(dtype: torch.dtype) -> bool:
    """Stock's kernel may have been compiled to round a product and a sum only once."""
    table = torch.arange(3000.0, device="cpu").sin().view(-1, 3).to(dtype)
    places, weight = table.argmin(1), table[1].abs()
    picked = table.gather(1, places[:, None])
    return all(
        _picked_loss(picked[:count], places[:count], places[:count] < 0, weight, "mean")
        == F.nll_loss(table[:count], places[:count], weight)
        for count in (*range(2, 20), len(table))
    )


def cross_entropy_loss(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Tensor | None:
    dropper = dropper_for(logits, target, *([] if weight is None else [weight]))
    if not (dropper and _takes(logits, target, weight, smoothing)):
        return None
    ignored = target == ignore_index
    places, classes = target.masked_fill(ignored, 0), logits.size(1)
    if logits.is_cpu and ((places < 0) | (places >= classes)).any():
        return None  # For stock's error. On a GPU, gather fails as its kernel does.
    options = dropper, target, weight, smoothing > 0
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
