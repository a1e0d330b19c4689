"""Model-written programs with the siblings of the in-place error.

Each takes None for its faulty form, or some words of a cure, which it then applies.
``# culprit`` marks the line to name.
"""

import contextlib
import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils.checkpoint import (
    checkpoint,
    create_selective_checkpoint_contexts,
    set_checkpoint_early_stop,
)

import safe_ops

PROTECT = "safe_ops.protect()"
MODIFIED, FREED = "modified by an inplace operation", "backward through the graph a second time"


class Case(NamedTuple):
    program: Callable
    kind: str
    stock: str | None  # Words of stock's error.
    cures: tuple
    misfits: tuple  # Words that would be bad advice here.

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


def case(kind, stock, *cures, misfits=()):
    def register(program):
        CASES[program.__name__] = Case(program, kind, stock, cures, misfits)

    return register


@case(
    "hooked_output",
    "is a view and is being modified inplace",
    "inplace=False",
    "a clone()",
    PROTECT,
)
def part_of_a_hooked_output(net, x, cure):
    net[0].register_full_backward_hook(lambda *_: None)
    hidden = net[0](x.requires_grad_())[1:]
    hidden = hidden.clone() if cure == "a clone()" else hidden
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


@case(
    "carried_graph",
    "backward through the graph a second time",
    "detach()",
    misfits=["retain_graph"],
)
def state_carried(net, x, cure):
    for _ in range(2):
        out = net(x.detach().t().t() if cure else x.t().t())
        out.sum().backward()
        x = out * 0.5  # culprit


@case(
    "carried_graph", "modified by an inplace operation", "drop retain_graph=True", "x = x.detach()"
)
def state_carried_with_retain_graph(net, x, cure):
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(2):
        x = net(x.detach() if cure else x)  # culprit
        x.sum().backward(retain_graph=not cure)
        optimizer.step()


@case(
    "carried_graph",
    "modified by an inplace operation",
    "drop retain_graph=True",
    "old = old.detach()",
)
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


@case("parameter", MODIFIED, "backward(inputs=...)")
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


@case("recomputation", None, "as an argument", misfits=["caches"])
def number_changed(net, x, cure):
    scale = 1

    def block(x, given):
        return (net(x) * (given if cure else scale)).sin()

    out = checkpoint(block, x, scale, use_reentrant=False)  # culprit
    scale = 2
    out.sum().backward()


@case("activation_output", MODIFIED, "SafeReLU", "safe_ops.patch()")
def residual_added_to_a_relu(net, x, cure):
    with safe_ops.patch(ops="relu" if cure == "safe_ops.patch()" else ()):
        hidden = (safe_ops.SafeReLU() if cure == "SafeReLU" else nn.ReLU())(net(x))
    hidden += x  # culprit
    hidden.square().sum().backward()


@case("activation_output", MODIFIED, "safe_ops.patch()")
def dropout_in_place_after_a_relu(net, x, cure):
    with safe_ops.patch(ops="relu" if cure else ()):
        F.dropout(net(x).relu(), inplace=True).sum().backward()  # culprit


@case("producer_output", MODIFIED, "clone() of its output", "out of place", PROTECT)
def probabilities_scaled(net, x, cure):
    out = net(x).softmax(1)
    out = out.clone() if cure == "clone() of its output" else out
    out = out * 3 if cure == "out of place" else out.mul_(3)  # culprit
    out.square().sum().backward()


@case("producer_output", MODIFIED, "clone() of its output", PROTECT, misfits=["out of place"])
def column_of_a_sigmoid_cleared(net, x, cure):
    out = net(x).sigmoid().clone() if cure else net(x).sigmoid()
    out[:, 0] = 0  # culprit
    out.square().sum().backward()


@case("producer_output", MODIFIED, "clone() of its output", PROTECT)
def another_name_reads_the_sum(net, x, cure):
    skip = net(x).tanh().clone() if cure else net(x).tanh()
    work = skip
    work += x  # culprit
    (skip + net(work)).square().sum().backward()


@case("shared_input", MODIFIED, "read a clone", "out of place", PROTECT)
def residual_added_to_a_layers_input(net, x, cure):
    hidden = net[0](x)
    branch = net[2](hidden.clone() if cure == "read a clone" else hidden)
    hidden = hidden + branch if cure == "out of place" else hidden.add_(branch)  # culprit
    hidden.square().sum().backward()


@case("shared_input", MODIFIED, "read a clone", "torch.stack()", PROTECT, misfits=["out of place"])
def recurrence_in_one_tensor(net, x, cure):
    states = list(x) if cure == "torch.stack()" else x.clone()
    for t in range(2):
        states[t + 1] = net(states[t].clone() if cure == "read a clone" else states[t])  # culprit
    torch.stack(list(states)).sum().backward()


@case("shared_input", MODIFIED, "read a clone", "torch.cat()", misfits=["out of place"])
def boundary_updated_from_itself(net, x, cure):
    memory = net(x[0])
    for row in x:
        part = (
            net[0].bias[:2] * (memory[:2].clone() if cure == "read a clone" else memory[:2])
            + row[:2]
        )
        if cure == "torch.cat()":
            memory = torch.cat([part, memory[2:]])
        else:
            memory[:2] = part  # culprit
    memory.square().sum().backward()


@case("buffer", MODIFIED, "read a clone", PROTECT)
def queue_updated_before_backward(net, x, cure):
    queue = x.t().sin()
    loss = (net(x) @ (queue.clone() if cure else queue)).square().sum()
    queue.copy_(x.t())  # culprit
    loss.backward()


@case("recomputation", None, "a clone() of that state as an argument", misfits=[PROTECT])
def buffer_that_a_checkpoint_saves(net, x, cure):
    def block(x, given):
        return (net(x) * (given if cure else shift)).sin()

    shift = x.cos()
    out = checkpoint(block, x, shift.clone(), use_reentrant=False)
    shift.add_(1)  # culprit
    out.sum().backward()


@case("parameter", MODIFIED, "Call backward() on each loss", misfits=["inputs=", "detach"])
def weights_restored_after_each_task(net, x, cure):
    optimizer, total = torch.optim.SGD(net.parameters(), 0.1), 0
    start = {name: value.clone() for name, value in net.state_dict().items()}
    for task in x:
        net(task).sum().backward()
        optimizer.step()
        loss = net(task * 2).square().sum()
        total = loss.backward() if cure else total + loss
        net.load_state_dict(start)  # culprit
    if not cure:
        total.backward()


@case("parameter", MODIFIED, "Call backward() on each loss", misfits=["inputs=", "detach"])
def step_before_the_only_backward(net, x, cure):
    loss = net(x).square().sum()
    if cure:
        loss.backward()
    net[2].weight.detach().mul_(0.5)  # culprit
    if not cure:
        loss.backward()


@case("parameter", None, "weight.clone()", misfits=["inputs=", "finished step"])
def scale_rewritten_between_two_uses(net, x, cure):
    scale, hidden = net[0].bias, net(x)
    for _ in range(2):
        scale.data.copy_(hidden.detach().abs().amax(0))  # culprit
        hidden = (hidden * (scale.clone() if cure else scale)).tanh()
    hidden.sum().backward()


@case("parameter", MODIFIED, "weight.clone()", misfits=["inputs="])
def table_renormalised_by_a_lookup(net, x, cure):
    table = net[0].weight
    scores = x.requires_grad_() @ (table.clone() if cure else table)
    rows = F.embedding(torch.arange(3), table, max_norm=0.1)  # culprit
    (scores * rows).sum().backward()


@case("parameter", MODIFIED, "a second forward after the step")
def generator_reuses_the_critics_scores(net, x, cure):
    fake, optimizer = net[0](x), torch.optim.SGD(net[2].parameters(), 0.1)
    score = net[2](fake).sum()
    net[2](fake.detach()).square().sum().backward()
    optimizer.step()  # culprit
    (net[2](fake).sum() if cure else score).backward()


@case("carried_graph", FREED, "give the earlier loss a detach()", misfits=["between the steps"])
def fake_is_not_detached_for_the_critic(net, x, cure):
    fake, optimizer = net[:2](x), torch.optim.SGD(net[2].parameters(), 0.1)
    net[2](fake.detach() if cure else fake).sum().backward()
    optimizer.step()
    (-net[2](fake).sum()).backward()  # culprit


@case("carried_graph", FREED, "pass retain_graph=True", misfits=["between the steps"])
def one_backward_for_each_output(net, x, cure):
    for part in net(x).square().sum(1):  # culprit
        part.backward(retain_graph=bool(cure))


@case("carried_graph", FREED, "compute it again in each step")
def batches_of_features_made_once(net, x, cure):
    data = net[:2](x)  # culprit
    for row in range(2):
        batch = (net[:2](x) if cure else data)[row]
        batch = batch + net[0].bias
        net[2](batch).sum().backward()


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("past_keys", torch.zeros(3, 4, dtype=torch.float64))


@case("carried_graph", FREED, "self.past_keys = self.past_keys.detach()", misfits=["retain_graph"])
def key_cache(net, x, cure):
    def attend(self, row):
        self.past_keys[1] = net(row)  # culprit
        return self.past_keys.sum(0).square().sum()

    memory = Memory()
    for row in x:
        attend(memory, row).backward()
        memory.past_keys = memory.past_keys.detach() if cure else memory.past_keys
    assert all(weight.grad.any() for weight in net.parameters())


@case("carried_graph", FREED, "compute it again in each step", misfits=["retain_graph"])
def cache_in_an_attack_on_a_frozen_model(net, x, cure):
    edges, cached = net[0].weight, None
    for _ in range(2):
        if cached is None or cure:
            cached = edges.softmax(1)  # culprit
        (gradient,) = torch.autograd.grad((x @ cached).square().sum(), edges)
        with torch.no_grad():
            edges += gradient


@case("carried_graph", FREED, "create_graph=True")
def force_in_the_loss(net, x, cure):
    energy = net(x.requires_grad_()).sum()
    (force,) = torch.autograd.grad(-energy, x, create_graph=bool(cure))  # culprit
    (energy.square() + (force - 1).square().sum()).backward()


@case("carried_graph", FREED, "create_graph=True")
def penalty_on_the_weights_gradient(net, x, cure):
    loss = net(x).square().sum()
    grads = torch.autograd.grad(loss, list(net.parameters()), create_graph=bool(cure))  # culprit
    loss += torch.stack([grad.norm() for grad in grads]).sum()
    loss.backward()


@case("hooked_output", "is a view and is being modified inplace", "a clone()", PROTECT)
def input_of_a_hooked_activation(net, x, cure):
    layer = nn.Identity()
    layer.register_full_backward_hook(lambda *_: None)
    hidden = layer(net(x))
    (hidden.clone() if cure else hidden).mul_(3).sum().backward()  # culprit


class Replicate(torch.autograd.Function):
    forward = staticmethod(lambda ctx, *weights: weights)
    backward = staticmethod(lambda ctx, *grads: grads)


@case("forbidden_view", "modified inplace", "clone()", misfits=[PROTECT])
def lookup_writes_a_replicated_table(net, x, cure):
    table, bias = Replicate.apply(net[0].weight, net[0].bias)
    rows = F.embedding(torch.arange(3), table.clone() if cure else table, max_norm=0.1)  # culprit
    (rows @ bias).square().sum().backward()


@case("forbidden_view", "A view was created in no_grad mode", "outside torch.no_grad()")
def slice_made_in_no_grad(net, x, cure):
    hidden = net(x)
    with torch.set_grad_enabled(bool(cure)):
        part = hidden[1:]
    part.mul_(2)  # culprit
    hidden.square().sum().backward()


@case("inference_tensor", "Inplace update to inference tensor", "torch.no_grad()", "clone()")
def counter_made_in_validation(net, x, cure):
    with torch.no_grad() if cure == "torch.no_grad()" else torch.inference_mode():
        total = x.sum(0)  # culprit
    total = total.clone() if cure == "clone()" else total
    (net(x) + total.add_(1)).square().sum().backward()


@case("backward_write", None, "a clone()")
def backward_writes_an_expanded_gradient(net, x, cure):
    def backward(ctx, grad):
        grad = grad.clone() if cure else grad
        grad[ctx.saved_tensors[0] < 0] *= 0.5  # culprit
        return grad

    _doubling(backward)(net(x)).sum().backward()


@case("backward_write", "more than one element", "out of place")
def backward_scales_an_expanded_gradient(net, x, cure):
    def backward(ctx, grad):
        return grad * 2 if cure else grad.mul_(2)  # culprit

    _doubling(backward)(net(x)).sum().backward()


@case("backward_write", None, "out of place")
def hook_writes_a_shared_gradient(net, x, cure):
    other, hooked = net[0](x), net[2](x) * 1
    hooked.register_hook(lambda grad: -grad if cure else grad.neg_())  # culprit
    (other + hooked).sin().sum().backward()


@case("ctx_attribute", None, "Keep a clone()", PROTECT)
def scale_kept_in_ctx(net, x, cure):
    def keep(ctx, _):
        ctx.scale = x.clone() if cure else x

    out = _doubling(lambda ctx, grad: ctx.scale * grad, keep)(net(x.clone()))
    x.zero_()  # culprit
    out.sum().backward()


@case("recomputation", None, "Move the change out of it")
def checkpoint_advances_a_counter(net, x, cure):
    count = torch.zeros((), dtype=x.dtype)

    def block(x):
        if not cure:
            count.add_(1)  # culprit
        return (net(x) * (count + 1)).sin().sin()

    count += bool(cure)
    checkpoint(block, x, use_reentrant=False).sum().backward()


@case("recomputation", None, "call backward() before changing it", misfits=["caches"])
def last_op_gets_another_mask(net, x, cure):
    def block(x):
        return net(x) * (torch.arange(3) >= state["start"])[:, None]

    state = {"start": 1}
    out = checkpoint(block, x, use_reentrant=False)  # culprit
    state["start"] = 1 if cure else 2
    out.square().sum().backward()


@case(
    "recomputation",
    "torch.utils.checkpoint: ",
    "call backward() before changing it",
    misfits=["caches"],
)
def layer_switched_off_before_backward(net, x, cure):
    out = checkpoint(net, x.requires_grad_(), use_reentrant=False)  # culprit
    net[1] = net[1] if cure else nn.Identity()
    out.sum().backward()


def _early_stop(cure):
    return set_checkpoint_early_stop(False) if cure else contextlib.nullcontext()


@case("recomputation", None, "set_checkpoint_early_stop(False)")
def rrelu_comes_last(net, x, cure):
    def block(x):
        return F.rrelu(net(x), training=True)  # culprit

    with _early_stop(cure):
        out = checkpoint(block, x, use_reentrant=False)
    out.sum().backward()


@case("recomputation", None, "set_checkpoint_early_stop(False)")
def rrelu_before_a_sum(net, x, cure):
    def block(x):
        return x + torch.rrelu(net(x), 0.1, 0.3, True)  # culprit

    with _early_stop(cure):
        out = checkpoint(block, x, use_reentrant=False)
    out.square().sum().backward()


@case("leaf", "a leaf Variable that requires grad", "into a clone() of the weight")
def learned_row_written_into_a_table(net, x, cure):
    table = net[2].weight.clone() if cure else net[2].weight
    table[3] = net[0](x[0])  # culprit
    F.embedding(torch.tensor([1, 3]), table).square().sum().backward()
    assert net[0].weight.grad.any()


@case("leaf", "a leaf Variable that requires grad", "into a clone() of the weight")
def low_rank_update_added_to_a_weight(net, x, cure):
    weight = net[2].weight.clone() if cure else net[2].weight
    weight += net[0].weight[:, :1] @ net[0].weight[:1]  # culprit
    F.linear(x, weight).square().sum().backward()
    assert net[0].weight.grad.any()


@case("carried_graph", FREED, "Move that block inside the loop", misfits=["detach"])
def orthogonal_weight_cached_over_two_steps(net, x, cure):
    parametrizations.orthogonal(net[2])
    with contextlib.nullcontext() if cure else parametrize.cached():
        for _ in range(2):
            with parametrize.cached():
                net(x).tanh().sum().backward()  # culprit


@case("carried_graph", MODIFIED, "Move that block inside the loop", misfits=["detach"])
def normalised_weight_cached_with_retain_graph(net, x, cure):
    optimizer = torch.optim.SGD(parametrizations.weight_norm(net[0]).parameters(), 0.1)
    with contextlib.nullcontext() if cure else parametrize.cached():
        for _ in range(2):
            with parametrize.cached():
                (x @ net[0].weight.t()).tanh().sum().backward(retain_graph=not cure)  # culprit
            optimizer.step()


@case("carried_graph", FREED, "weight_orig * layer.weight_mask", misfits=["detach"])
def pruned_layer_is_only_read(net, x, cure):
    layer = prune.l1_unstructured(net[0], "weight", 0.3)  # culprit
    for _ in range(2):
        if cure:
            layer.weight = layer.weight_orig * layer.weight_mask
        (x @ layer.weight.t()).square().sum().backward()


@case("carried_graph", FREED, "attention.out_proj.weight_orig", misfits=["detach"])
def pruned_projection_of_attention(net, x, cure):
    attention = nn.MultiheadAttention(4, 2).double()
    prune.l1_unstructured(attention.out_proj, "weight", 0.3)  # culprit
    for _ in range(2):
        if cure:
            attention.out_proj.weight = (
                attention.out_proj.weight_orig * attention.out_proj.weight_mask
            )
        attention(net(x), x, x)[0].square().sum().backward()


def _only_read(net, x):
    for _ in range(2):
        F.linear(x, net[0].weight).square().sum().backward()


@case("carried_graph", FREED, "torch.nn.utils.parametrizations", misfits=["detach"])
def old_weight_norm_is_only_read(net, x, cure):
    (parametrizations.weight_norm if cure else WeightNorm.apply)(net[0], "weight", 0)  # culprit
    _only_read(net, x)


@case("carried_graph", FREED, "torch.nn.utils.parametrizations", misfits=["detach"])
def old_spectral_norm_is_called_only_once(net, x, cure):
    (parametrizations if cure else nn.utils).spectral_norm(net[0])(x)  # culprit
    _only_read(net, x)


@case("carried_graph", FREED, "views = [t.detach() for t in views]", misfits=["pose"])
def result_stored_for_a_later_step(net, x, cure):
    views = [x, x + 1]
    for camera in (0, 1, 0):
        views = [t.detach() for t in views] if cure else views
        pose = views[camera].cos()
        views[camera] = pose + net(x)  # culprit
        views[camera].square().sum().backward()


@case("parameter", MODIFIED, "run a second forward after the first step", misfits=["inputs="])
def two_tasks_on_one_network(net, x, cure):
    optimizer, task = torch.optim.SGD(net.parameters(), 0.1), net(x).sum()
    net(2 * x).square().sum().backward()
    optimizer.step()  # culprit
    (net(x).sum() if cure else task).backward()


@case("parameter", MODIFIED, "Add the losses", misfits=["inputs="])
def two_heads_with_one_optimizer(net, x, cure):
    head = nn.Linear(4, 1).double()
    optimizer, hidden = torch.optim.SGD([*net.parameters(), *head.parameters()], 0.1), net(x)
    first, second = hidden.square().sum(), head(hidden).sum()
    (first + second if cure else first).backward(retain_graph=True)
    optimizer.step()  # culprit
    if not cure:
        second.backward()


@case("parameter", MODIFIED, "Add the losses", misfits=["inputs="])
def trunk_in_two_optimizers(net, x, cure):
    head = nn.Linear(4, 1).double()
    optimizers = [
        torch.optim.SGD([*net.parameters(), *own], 0.1) for own in ([], head.parameters())
    ]
    first, second = net(x).square().sum(), head(net(x)).sum()
    (first + second if cure else first).backward()
    optimizers[0].step()  # culprit
    if not cure:
        second.backward()


def _windows(net, x, cure, window, advance):
    position, outs = torch.tensor(1), []
    for _ in range(2):
        given = position.clone() if cure else position

        def block(x, own=(given,)):
            return net(window(x, own[0])).sin().sum()

        outs.append(checkpoint(block, x, use_reentrant=False))
        advance(position)
    sum(outs).backward()


@case("recomputation", "different metadata", "a clone() of that state as an argument")
def index_read_with_item(net, x, cure):
    _windows(net, x, cure, lambda x, at: x[: at.item()], lambda at: at.add_(1))  # culprit


@case("recomputation", "different metadata", "a clone() of that state as an argument")
def index_that_bounds_a_slice(net, x, cure):
    _windows(net, x, cure, lambda x, at: x[:at], lambda at: at.add_(1))  # culprit


@case("recomputation", None, "a clone() of that state as an argument")
def index_that_changes_no_shape(net, x, cure):
    _windows(net, x, cure, lambda x, at: x[int(at) % 3], lambda at: at.add_(1))  # culprit


def _keeping_casts():
    return create_selective_checkpoint_contexts([torch.ops.aten._to_copy.default])


@case("recomputation", "not found in storage", "cache_enabled=False")
def selective_checkpoint_twice_under_autocast(net, x, cure):
    net, x = net.float(), x.float().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=not cure):
        for _ in range(2):
            x = checkpoint(net, x, use_reentrant=False, context_fn=_keeping_casts)  # culprit
    x.float().sum().backward()


@case("recomputation", "not found in storage", "cache_enabled=False")
def selective_checkpoint_after_a_plain_call(net, x, cure):
    net, x = net.float(), x.float()
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=not cure):
        x = net(x)
        x = checkpoint(net, x, use_reentrant=False, context_fn=_keeping_casts)  # culprit
    x.float().sum().backward()


def _sharded(layer, x):
    """The part of FSDP2 that matters here: a hook on the output brings the weight back."""
    weight, storage = layer.weight.detach().clone(), layer.weight.untyped_storage()

    def gather(_):
        storage.resize_(weight.nbytes)
        layer.weight.data.copy_(weight)

    out = layer(x).view(1, *x.shape)
    out.register_hook(gather)
    storage.resize_(0)
    return out


@case("hooked_output", "", "a clone()", "out of place")
def residual_added_to_a_sharded_layers_output(net, x, cure):
    hidden = net[0](x)
    out = _sharded(net[2], hidden)
    out = out.clone() if cure == "a clone()" else out
    out = out + hidden if cure == "out of place" else out.add_(hidden)  # culprit
    out.square().sum().backward()


@case("hooked_output", "", "inplace=False")
def relu_in_place_on_a_sharded_layers_output(net, x, cure):
    F.relu(_sharded(net[2], net[0](x)), inplace=not cure).sum().backward()  # culprit


@case("carried_graph", FREED, "state = tuple(t.detach() for t in state)")
def pair_of_states(net, x, cure):
    state = x, x
    for _ in range(2):
        state = net(state[0] + state[1]), net[0](state[1])  # culprit
        sum(state).sum().backward()
        state = tuple(t.detach() for t in state) if cure else state


@case("carried_graph", FREED, "bank.clear()")
def bank_that_grows(net, x, cure):
    bank = []
    for batch in x:
        if cure:
            bank.clear()
        bank.append(net[0](batch).tanh())  # culprit
        net[2](torch.stack(bank)).square().sum().backward()


@case("carried_graph", FREED, "use_reentrant=False", "as an argument", misfits=["detach"])
def two_checkpoints_close_over_features(net, x, cure):
    features, h = net[0](x).tanh(), x.requires_grad_()
    given = [features] * (cure == "as an argument")

    def block(t, f=features):
        return net[2](t) * f

    for _ in range(2):
        h = checkpoint(block, h, *given, use_reentrant=cure != "use_reentrant=False")  # culprit
    h.square().sum().backward()


@case("carried_graph", FREED, "use_reentrant=False", misfits=["retain_graph"])
def checkpoint_closes_over_what_the_loss_reads(net, x, cure):
    features, reentrant = net[0](x.requires_grad_()).tanh(), not cure
    h = checkpoint(lambda t: net[2](t) * features, x, use_reentrant=reentrant)  # culprit
    (h * features).sum().backward()


@case("recomputation", None, "preserve_rng_state=False")
def dropout_is_drawn_again(net, x, cure):
    def block(t):
        return net[2](F.dropout(net[0](t)))  # culprit

    checkpoint(block, x, use_reentrant=False, preserve_rng_state=bool(cure)).sum().backward()


@case("recomputation", None, "pass the noise as an argument")
def own_generator_is_drawn_again(net, x, cure):
    generator = torch.Generator().manual_seed(1)

    def draw():
        return torch.randn(3, 4, dtype=x.dtype, generator=generator)  # culprit

    def block(t, noise):
        return net[2](net[0](t) * (draw() if noise is None else noise))

    checkpoint(block, x, draw() if cure else None, use_reentrant=False).sum().backward()


@case("recomputation", None, "use_reentrant=False", "return that tensor")
def keys_leave_through_a_dict(net, x, cure):
    shared = {}

    def block(t):
        shared["keys"] = net[0](t)  # culprit
        return t.sin(), shared["keys"]

    def run(t):
        return block(t)[: 1 + (cure == "return that tensor")]

    h, *keys = checkpoint(run, x.requires_grad_(), use_reentrant=cure != "use_reentrant=False")
    (net[2](h) * (keys[0] if keys else shared["keys"])).sum().backward()


@case("recomputation", None, "use_reentrant=False")
def loss_leaves_through_an_attribute(net, x, cure):
    def block(t):
        h = net[0](t)
        net.balance = h.square().mean()  # culprit
        return h

    h = checkpoint(block, x.requires_grad_(), use_reentrant=not cure)
    (net[2](h).sum() + 0.1 * net.balance).backward()


def weight_is_released(net, x, cure, release):
    norm = nn.LayerNorm(4).double().requires_grad_(False)
    whole = norm.weight.data
    norm.register_forward_pre_hook(lambda *_: setattr(norm.weight, "data", whole))
    if not cure:
        norm.register_forward_hook(release)
    checkpoint(nn.Sequential(net[0], norm, net[2]), x, use_reentrant=False).sin().sum().backward()


@case("recomputation", "Recomputed values for the following", "Leave its .data alone")
def weight_is_emptied(net, x, cure):
    def release(layer, *_):
        layer.weight.data = layer.weight.new_empty(0)  # culprit

    weight_is_released(net, x, cure, release)


@case("recomputation", "Recomputed values for the following", "Leave its .data alone")
def weight_is_sharded(net, x, cure):
    def release(layer, *_):
        layer.weight.data = layer.weight.data[:2].clone()  # culprit

    weight_is_released(net, x, cure, release)


@case("inference_tensor", "Inference tensors cannot be saved", "nn.Parameter(", "torch.no_grad()")
def weight_resized_in_inference_mode(net, x, cure):
    with torch.no_grad() if cure == "torch.no_grad()" else torch.inference_mode():
        net[2].weight = nn.Parameter(net[2].weight * 2)  # culprit
    if cure == "nn.Parameter(":
        net[2].weight = nn.Parameter(net[2].weight.clone())
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    net(x).sum().backward()
    optimizer.step()


@case("inference_tensor", "Inference tensors cannot be saved", "torch.no_grad()")
def layer_replaced_in_inference_mode(net, x, cure):
    with torch.no_grad() if cure else torch.inference_mode():
        net[2].weight = nn.Parameter(torch.eye(4, dtype=x.dtype))  # culprit
    net(x).sum().backward()


@case("leaf", "a leaf Variable that requires grad", "clone()", misfits=["the weight"])
def embeddings_are_a_leaf(net, x, cure):
    tokens = x.requires_grad_().clone() if cure else x.requires_grad_()
    tokens[0] = net(x[1])  # culprit
    tokens.square().sum().backward()


class Thrifty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores, write):
        ctx.save_for_backward(write(scores))
        return scores.sum()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


@case("undeclared_write", None, "Give it a clone()")
def input_is_read_after_a_function_wrote_it(net, x, cure):
    scores = net(x)
    loss = Thrifty.apply(scores.clone() if cure else scores, lambda t: t.exp_())  # culprit
    (loss + scores.square().sum()).backward()


@case("shared_input", None, "Give it a clone()")
def input_is_read_before_a_function_wrote_it(net, x, cure):
    penalty = (scores := net(x)).square().sum()
    loss = Thrifty.apply(scores.clone() if cure else scores, lambda t: t.exp_())  # culprit
    (loss + penalty).backward()
