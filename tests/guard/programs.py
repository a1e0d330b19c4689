"""Model-written random programs, and what each should give.

``python -m tests.guard.programs COUNT [FIRST_SEED]`` runs many, and counts the outcomes.

The oracle runs the same steps with no checkpoint and no offloading, and copies each tensor
when it is saved. A guard is wrong if it returns anything else. A refusal is a false alarm
if stock, with the checkpoints and the offloading, gives the oracle's results.
"""

import contextlib
import functools
import random
import sys
import threading
import warnings
from collections import Counter
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

import safe_ops
from safe_ops._autograd import producers

from ..harness import STOCK_ERROR, copy_all


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad * b, grad * a


class Scribbler(torch.autograd.Function):
    """Its backward reuses what it saved, as lean kernels do."""

    @staticmethod
    def forward(ctx, a):
        ctx.save_for_backward(a.cos())
        return a.sin()

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0].mul_(grad)


class Replay(torch.autograd.Function):
    """Recomputes, as a reversible block does."""

    @staticmethod
    def forward(ctx, function, a):
        ctx.function = function
        ctx.save_for_backward(a)
        return function(a)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            a = ctx.saved_tensors[0].detach().requires_grad_()
            torch.autograd.backward(ctx.function(a), grad)
        return None, a.grad


class Failure(Exception):
    pass


OPS = [
    lambda m, a, b: a * b,
    lambda m, a, b: a @ b / 4,
    lambda m, a, b: a.sigmoid(),
    lambda m, a, b: a.softmax(0),
    lambda m, a, b: a.relu(),
    lambda m, a, b: a.sin() + b,
    lambda m, a, b: a[:, :1].expand(4, 4) * b[2],
    lambda m, a, b: a[:2, 1:].sin().sum() * b[2:].cos().repeat(2, 1),
    lambda m, a, b: F.layer_norm(a, (4,), b[0]),
    lambda m, a, b: safe_ops.leaky_relu(a, 0.2),
    lambda m, a, b: m.linear(a).tanh(),
    lambda m, a, b: m.linear(a) * m.table,
    lambda m, a, b: m.norm(a, training=True),
    lambda m, a, b: m.norm(a, training=False),
    lambda m, a, b: Product.apply(a, b),
    lambda m, a, b: a * m.shared,
    lambda m, a, b: F.gelu(a + m.scale).square(),
    lambda m, a, b: torch.cat([a[:2], b[2:]]).float().sin().double(),
]
TRAINING_NORM = 12  # This op overwrites the statistics that the next one saves.
VIEWS = [
    lambda a: a.t(),
    lambda a: a.detach(),
    lambda a: a.view(16).view(4, 4) if a.is_contiguous() else a[:],
]
# What is recomputed. The layer and the table are closed over.
BLOCKS = [
    lambda m, a: a.sin().exp(),
    lambda m, a: m.linear(a).tanh(),
    lambda m, a: (a * m.table).sigmoid(),
    lambda m, a: m.linear(a.cos()) * m.table,
]
WRITES = [
    lambda a, b: a.add_(b.clone()),
    lambda a, b: a.mul_(b.tanh()),
    lambda a, b: a[1:3, ::2].fill_(0.5),
    lambda a, b: a[3].mul_(0.7),
    lambda a, b: a[:, 0].copy_(b[1].clone()),
    lambda a, b: a[4:].zero_(),
    lambda a, b: a.t_(),
    lambda a, b: a.unsqueeze_(0).squeeze_(0),
    lambda a, b: a.relu_(),
    lambda a, b: a.sigmoid_(),
    lambda a, b: safe_ops.scatter_onehot(a, inplace=True),
    lambda a, b: safe_ops.relu(a[2:], inplace=True),
    lambda a, b: safe_ops.relu(a[4:], inplace=True),
    lambda a, b: torch.neg(b.detach().clone(), out=a.detach()),
    lambda a, b: torch._foreach_add_([a.detach(), b.detach()], 0.25),
]
UNSEEN_WRITES = [
    lambda a, b: a.data.mul_(0.5),
    lambda a, b: a.data[0, 1:].add_(1),
    lambda a, b: a.data[2].add_(1),
    lambda a, b: a.detach().numpy().__iadd__(1),
    lambda a, b: a.data_ptr(),
]
OPTIMIZERS = [{"foreach": False}, {"foreach": True}, {"fused": True}]
STATE = [
    lambda m: m.table.mul_(1.5),
    lambda m: m.table.t_(),
    lambda m: m.table[1].add_(1),
    lambda m: setattr(m.table, "data", m.table + 1),
    lambda m: setattr(m.weight, "data", m.weight.data * 0.9),
    lambda m: m.weight.data.mul_(0.9),
    lambda m: m.shared.add_(1),
]
KINDS = {
    "op": (OPS, 8),
    "view": (VIEWS, 2),
    "scribble": ([Scribbler.apply], 0.5),
    "offloaded": (OPS, 1.5),
    "checkpoint": (BLOCKS, 1),
    "reentrant": (BLOCKS, 0.6),
    "replay": (BLOCKS, 0.4),
    "write": (WRITES, 3),
    "unseen": (UNSEEN_WRITES, 1),
    "threaded": (WRITES, 0.4),
    "step": (OPTIMIZERS, 0.6),
    "state": (STATE, 0.8),
    "backward": ([None], 1),
    "failure": ([None], 0.5),
}
RECOMPUTED = ("checkpoint", "reentrant", "replay")
# The steps on which stock itself can be silently wrong.
SILENT = ("unseen", "step", "state", "offloaded", *RECOMPUTED)
WRITING = ("write", "unseen", "threaded", "step", "state")
AS_STOCK = "wrong, as stock is"


def generate(seed, without=()):
    draw = random.Random(seed)
    kinds = [kind for kind in KINDS if kind not in without]
    chosen = draw.choices(kinds, [KINDS[kind][1] for kind in kinds], k=draw.randint(3, 14))
    return [
        (kind, draw.randrange(len(KINDS[kind][0])), draw.randrange(5), draw.randrange(5))
        for kind in chosen
    ]


_START = torch.randn(6, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


class Model:
    """A linear layer, a batch norm and two buffers. A module would be slow to make so often."""

    def __init__(self):
        self.table, self.shared = _START[0].clone(), _START[1].clone()
        self.shared.numpy()  # From now on no storage callback can watch it.
        self.mean, self.variance = _START[2, 0].clone(), _START[2, 1].exp()
        self.parameters = [nn.Parameter(t.clone()) for t in (*_START[3:], *_START[2, 2:])]
        self.first, self.second, self.weight, self.bias, self.scale = self.parameters

    def linear(self, x):
        return F.linear(x, self.weight, self.bias)

    def norm(self, x, training):
        return F.batch_norm(x.contiguous(), self.mean, self.variance, self.scale, None, training)


def _write(function, a, b):
    base = a if a._base is None else a._base
    function(a.detach(), b.detach()) if base.is_leaf else function(a, b)


def _on_a_thread(function, *arguments):
    errors = []

    def work():
        try:
            function(*arguments)
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    if errors:
        raise errors[0]


def run(program, plainly=False):
    """The gradients of each backward, and the final values."""
    model = Model()
    parameters = model.parameters
    pool, results = [model.first, model.second, model.first * model.second], []

    def backward(tensors, retain=True, fails=False):
        losses = [(tensor * (i + 1)).sum() for i, tensor in enumerate([model.first, *tensors])]
        if fails:

            def fail(_):
                raise Failure

            handle = model.first.register_hook(fail)
            with contextlib.suppress(Failure):
                sum(losses).backward(retain_graph=True)
            return handle.remove()
        for parameter in parameters:
            parameter.grad = None
        sum(losses).backward(retain_graph=retain)
        results.append(
            [torch.zeros_like(p) if p.grad is None else p.grad.clone() for p in parameters]
        )

    def recompute(kind, block, a):
        a = a if a.requires_grad else a + model.second
        if plainly:
            return block(model, a)
        if kind == "replay":
            return Replay.apply(lambda t: block(model, t), a)
        return checkpoint(block, model, a, use_reentrant=kind == "reentrant")

    for kind, number, i, j in program:
        choice, a, b = KINDS[kind][0][number], pool[-1 - i % len(pool)], pool[-1 - j % len(pool)]
        if kind in ("op", "offloaded"):
            with save_on_cpu() if kind == "offloaded" and not plainly else contextlib.nullcontext():
                pool.append(choice(model, a, b))
        elif kind == "scribble" and plainly:
            pool.append(a.sin())
        elif kind in ("view", "scribble"):
            pool.append(choice(a))
        elif kind in RECOMPUTED:
            pool.append(recompute(kind, choice, a))
        elif kind in ("write", "unseen"):
            _write(choice, a, b)
        elif kind == "threaded":  # No guard covers what that thread saves.
            _on_a_thread(choice, a.detach(), b.detach())
        elif kind == "step":
            for parameter in parameters:
                parameter.grad = torch.ones_like(parameter)
            torch.optim.Adam(parameters, 0.1, **choice).step()
        elif kind == "state":
            choice(model)
        else:
            backward([a, b], fails=kind == "failure")
    backward(pool, retain=False)
    return results, [tensor.detach() for tensor in pool]


def oracle(program):
    # Our in-place ops refuse to overwrite a producer's output under hooks that are not a guard's.
    with mock.patch.object(producers, "_do_its_hooks_allow_it", lambda slot: True), copy_all():
        return run(program, plainly=True)


def agree(got, wanted):
    flat = (torch.cat([t.flatten() for ts in (*r[0], r[1]) for t in ts]) for r in (got, wanted))
    return torch.allclose(*flat, rtol=1e-7, atol=1e-9, equal_nan=True)


def results(program, context):
    """None if the program is refused."""
    try:
        with context:
            return run(program)
    except RuntimeError as error:
        if STOCK_ERROR in str(error) or "Pass inplace=False" in str(error):
            return None
        raise


def outcome(program, context, wanted):
    got = results(program, context)
    return "refused" if got is None else "right" if agree(got, wanted) else "wrong"


@contextlib.contextmanager
def _both():
    with safe_ops.recompute(), safe_ops.protect(parameters="allow"):
        yield


GUARDS = {
    "protect": lambda: safe_ops.protect(parameters="allow"),
    "diagnose": safe_ops.diagnose,
    "protect with recompute": _both,
}


def accepted_by_stock(program):
    """The program without those of its writes that make stock refuse it."""
    chosen = {place for place, step in enumerate(program) if step[0] not in WRITING}
    for place in sorted(set(range(len(program))) - chosen):
        trial = [program[i] for i in sorted({*chosen, place})]
        if results(trial, contextlib.nullcontext()) is not None:
            chosen.add(place)
    return [program[i] for i in sorted(chosen)]


def _is_write(step):
    return step[0] in WRITING or (step[0] in ("op", "offloaded") and step[1] == TRAINING_NORM)


def _with_one_write(program, place):
    """Any other norm runs in eval mode, and any other write is taken out."""
    return [
        step if i == place or not _is_write(step) else (step[0], TRAINING_NORM + 1, *step[2:])
        for i, step in enumerate(program)
        if i == place or step[0] not in WRITING
    ]


def _beside_stock(program, guard):
    """Say "right", "same" if it is wrong just as stock is, or else "differs"."""
    stocks, ours = (results(program, context) for context in (contextlib.nullcontext(), guard()))
    if ours and agree(ours, oracle(program)):
        return "right"
    return "same" if stocks and ours and agree(ours, stocks) else "differs"


def _is_wrong_as_stock_is(program, guard):
    """Whether stock gives the same wrong result, once the writes that it refuses are taken out.

    recompute() is immune to an unseen write to a tensor that it rebuilds. Beside a second write
    that makes its result differ from stock's, so such writes are also tried one at a time.
    """
    accepted = accepted_by_stock(program)
    if (whole := _beside_stock(accepted, guard)) != "differs":
        return whole == "same"
    writes = [place for place, step in enumerate(accepted) if _is_write(step)]
    verdicts = {
        _beside_stock(accepted_by_stock(_with_one_write(accepted, w)), guard) for w in writes
    }
    return "same" in verdicts and "differs" not in verdicts


def judge(program):
    """What each block did: "right", "refused", "false alarm", "wrong, as stock is" or "wrong"."""
    wanted, verdicts = oracle(program), {}
    stock = functools.cache(lambda: outcome(program, contextlib.nullcontext(), wanted))
    for name, guard in {**GUARDS, "recompute": safe_ops.recompute}.items():
        verdicts[name] = outcome(program, guard(), wanted)
        if verdicts[name] == "refused" and stock() == "right":
            verdicts[name] = "false alarm"
        if verdicts[name] == "wrong" and _is_wrong_as_stock_is(program, guard):
            verdicts[name] = AS_STOCK
    return verdicts


def survey(seeds):
    """The count of each guard's verdicts, and the seeds that went wrong."""
    counts, wrong = {name: Counter() for name in (*GUARDS, "recompute")}, []
    for seed in seeds:
        with (
            warnings.catch_warnings(),
            safe_ops.patch() if seed % 4 == 0 else contextlib.nullcontext(),
        ):
            warnings.simplefilter("ignore")
            try:
                verdicts = judge(generate(seed))
            except Exception as error:
                raise AssertionError(f"seed {seed}: {generate(seed)}") from error
        for name, verdict in verdicts.items():
            counts[name][verdict] += 1
        wrong += [(seed, name) for name, verdict in verdicts.items() if verdict == "wrong"]
    return counts, wrong


if __name__ == "__main__":
    torch.set_num_threads(1)
    count, first = (*map(int, sys.argv[1:]), 0)[:2]
    counts, wrong = survey(range(first, first + count))
    print(*(f"{name}: {dict(verdicts)}" for name, verdicts in counts.items()), sep="\n")
    print("wrong:", wrong)
    sys.exit(bool(wrong))
