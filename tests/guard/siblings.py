"""Model-written programs with the siblings of the in-place error.

Each takes None for its faulty form, or some words of a cure, which it then applies.
``# culprit`` marks the line to name.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

PROTECT = "safe_ops.protect()"


class Case(NamedTuple):
    program: Callable
    kind: str
    stock: str | None  # Words of stock's error.
    cures: tuple

    @property
    def culprit(self):
        lines, first = inspect.getsourcelines(self.program)
        return next(first + i for i, line in enumerate(lines) if "# culprit" in line)

    def run(self, cure=None):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).double()
        self.program(net, torch.randn(3, 4, dtype=torch.float64), cure)
        return [(p.detach(), p.grad) for p in net.parameters()]


CASES = {}


def case(kind, stock, *cures):
    def register(program):
        CASES[program.__name__] = Case(program, kind, stock, cures)

    return register


@case("hooked_output", "is a view and is being modified inplace", "inplace=False", PROTECT)
def part_of_a_hooked_output(net, x, cure):
    net[0].register_full_backward_hook(lambda *_: None)
    hidden = net[0](x.requires_grad_())[1:]
    hidden = F.relu(hidden, cure != "inplace=False")  # culprit
    net[2](hidden).sum().backward()


@case("forbidden_view", "returns multiple views", "out of place", "clone()", PROTECT)
def piece(net, x, cure):
    left, right = net(x).chunk(2, 1)
    left = left.clone() if cure == "clone()" else left
    left = left * 3 if cure == "out of place" else left.mul_(3)  # culprit
    (left * right).sum().backward()


@case("forbidden_view", "another view of its base has been modified inplace", "clone()")
def whole_written_while_a_piece_is_in_use(net, x, cure):
    whole = net(x)
    left = whole.chunk(2, 1)[0]
    left = left.clone() if cure else left
    whole.mul_(3)  # culprit
    (left.sin().sum() + whole.sum()).backward()


@case("forbidden_view", "A view was created in no_grad mode", "outside torch.no_grad()", "clone()")
def view_made_in_no_grad(net, x, cure):
    with torch.set_grad_enabled(cure == "outside torch.no_grad()"):
        row = x.clone()[0]
    row = row.clone() if cure == "clone()" else row
    row += net(x)[0]  # culprit
    row.square().sum().backward()


@case("leaf", "a leaf Variable that requires grad", "with torch.no_grad():")
def weight_updated_by_hand(net, x, cure):
    net(x).sum().backward()
    with torch.set_grad_enabled(not cure):
        net[0].weight[0] -= net[0].weight.grad[0]  # culprit


@case("leaf", "a leaf Variable that requires grad", "inplace=False")
def weight_rectified(net, x, cure):
    (net(x) * F.relu(net[0].bias, not cure)).sum().backward()  # culprit


@case("carried_graph", "backward through the graph a second time", "detach()")
def state_carried(net, x, cure):
    for _ in range(2):
        out = net(x.detach().t().t() if cure else x.t().t())
        out.sum().backward()
        x = out * 0.5  # culprit


@case("carried_graph", "modified by an inplace operation", "detach()")
def state_carried_with_retain_graph(net, x, cure):
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(2):
        x = net(x.detach() if cure else x)  # culprit
        x.sum().backward(retain_graph=not cure)
        optimizer.step()


@case("carried_graph", "modified by an inplace operation", "detach()")
def policy_with_old_log_probabilities(net, x, cure):
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    old = net(x).log_softmax(1)  # culprit
    old = old.detach() if cure else old
    for _ in range(2):
        ratio = (net(x).log_softmax(1) - old[:, :]).exp()
        optimizer.zero_grad()
        ratio.clamp(0.8, 1.2)[:, 0].sum().backward(retain_graph=not cure)
        optimizer.step()


@case("carried_graph", "backward through the graph a second time", "compute it again in each step")
def features_made_before_the_loop(net, x, cure):
    features = net[:2](x)  # culprit
    for _ in range(2):
        net[2](net[:2](x) if cure else features).sum().backward()


@case("carried_graph", "a second time", "call backward() once", "pass retain_graph=True")
def two_losses_on_one_forward(net, x, cure):
    out = net(x)
    first = out.sum()
    second = out.square().sum()  # culprit
    if cure == "call backward() once":
        return (first + second).backward()
    first.backward(retain_graph=bool(cure))
    second.backward()


@case("parameter", "modified by an inplace operation", "backward(inputs=...)")
def critic_stepped_between_two_losses(net, x, cure):
    score, critic = net(x).sum(), list(net[2].parameters())
    optimizer = torch.optim.SGD(critic, 0.1)
    score.backward(inputs=critic if cure else None, retain_graph=True)
    if cure:
        (-score).backward(inputs=list(net[0].parameters()))
    optimizer.step()  # culprit
    if not cure:
        (-score).backward()


@case("inference_tensor", "cannot be saved for backward", "torch.no_grad()", "clone()")
def table_made_in_validation(net, x, cure):
    with torch.no_grad() if cure == "torch.no_grad()" else torch.inference_mode():
        table = x.cos()  # culprit
    (net(x) * (table.clone() if cure == "clone()" else table)[:]).sum().backward()


def _doubling(backward, keep=lambda ctx, x: ctx.save_for_backward(x)):
    def forward(ctx, x):
        keep(ctx, x)
        return x * x

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Square", (torch.autograd.Function,), members).apply


@case("backward_write", "modified by an inplace operation", "out of place", "clone()")
def backward_reuses_what_it_saved(net, x, cure):
    def backward(ctx, grad):
        (saved,) = ctx.saved_tensors
        saved = saved.clone() if cure == "clone()" else saved
        return saved * 2 * grad if cure == "out of place" else saved.mul_(2 * grad)  # culprit

    _doubling(backward)(net(x).tanh()).sum().backward()


@case("backward_write", None, "out of place", "clone()")
def backward_reuses_a_shared_gradient(net, x, cure):
    def backward(ctx, grad):
        grad, slope = grad.clone() if cure == "clone()" else grad, 2 * ctx.saved_tensors[0]
        return grad * slope if cure == "out of place" else grad.mul_(slope)  # culprit

    hidden = net[0](x)
    (hidden + _doubling(backward)(net[2](hidden).flatten()).view(3, 4)).sin().sum().backward()


@case("ctx_attribute", None, "Keep a clone()", "out of place", PROTECT)
def input_kept_in_ctx(net, x, cure):
    def keep(ctx, x):
        ctx.x = x.clone() if cure == "Keep a clone()" else x

    hidden = net(x)
    out = _doubling(lambda ctx, grad: 2 * ctx.x * grad, keep)(hidden)
    hidden = hidden + out if cure == "out of place" else hidden.add_(out)  # culprit
    hidden.sum().backward()


@case("recomputation", "different metadata", "turn caches off")
def cache_grows_twice(net, x, cure):
    cache = [x[:0]]

    def block(x):
        keys = net(x)
        if not cure:
            keys = cache[0] = torch.cat([cache[0], keys])  # culprit
        return (keys @ keys.T).softmax(0)[0]

    checkpoint(block, x, use_reentrant=False)[0].backward()


def _two_batches(net, x, cure, reentrant, refill):
    shift, outs = torch.zeros(4, dtype=x.dtype), []

    def block(x, given=None):
        return (net(x) + (shift if given is None else given)).sin()

    for value in (1, 2):
        refill(shift, torch.full_like(shift, value))
        state = [shift.clone()] if cure else []
        outs.append(checkpoint(block, x.requires_grad_(), *state, use_reentrant=reentrant))
    sum(outs).sum().backward()


@case("recomputation", None, "a clone() of that state as an argument")
def buffer_refilled(net, x, cure):
    _two_batches(net, x, cure, False, lambda shift, new: shift.copy_(new))  # culprit


@case("recomputation", None, "a clone() of that state as an argument")
def buffer_refilled_under_a_reentrant_checkpoint(net, x, cure):
    _two_batches(net, x, cure, True, lambda shift, new: shift.copy_(new))  # culprit


@case("recomputation", None, "as an argument")
def number_changed(net, x, cure):
    scale = 1

    def block(x, given):
        return (net(x) * (given if cure else scale)).sin()  # culprit

    out = checkpoint(block, x, scale, use_reentrant=False)
    scale = 2
    out.sum().backward()
