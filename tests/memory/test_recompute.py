"""recompute() keeps less, and changes nothing else."""

import contextlib
import copy
import ctypes
import gc
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

import safe_ops
from safe_ops import recompute
from safe_ops._memory.allocations import live_and_peak

from ..harness import STOCK_ERROR, assert_same, measure, needs_native_engine

pytestmark = needs_native_engine


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(8 * n), nn.ReLU(True), nn.Conv2d(8 * n, 8, 1))
            for n in range(1, 5)
        )

    def forward(self, x):
        pieces = [x + 1]
        for layer in self.layers:
            pieces.append(layer(torch.cat(pieces, 1)))
        return pieces[-1]


def stack(*between):
    return nn.Sequential(
        *(m for _ in range(4) for m in (nn.Conv2d(8, 8, 1), *copy.deepcopy(between)))
    )


# With the most of stock's bytes that each may keep.
MODELS = {
    "batch_norm_relu6": (lambda: stack(nn.BatchNorm2d(8), nn.ReLU6(True)), 0.45),
    "bare_norm": (lambda: stack(nn.BatchNorm2d(8, affine=False), nn.SiLU()), 0.45),
    "frozen_norm_silu": (lambda: stack(nn.BatchNorm2d(8).eval(), nn.SiLU(True)), 0.45),
    "group_norm_gelu": (lambda: stack(nn.GroupNorm(2, 8), nn.GELU("tanh")), 0.45),
    "layer_norm_dropout": (lambda: stack(nn.LayerNorm(12), nn.Hardswish(), nn.Dropout()), 0.65),
    "rms_norm_pad": (lambda: stack(nn.RMSNorm(12), nn.ZeroPad2d((0, 0, 1, 0)), nn.Mish()), 0.45),
    "instance_norm": (lambda: stack(nn.InstanceNorm2d(8, track_running_stats=True), nn.ELU()), 0.6),
    "dense": (Dense, 0.3),
}


def train(model, context, *, autocast=False, layout=torch.contiguous_format):
    torch.manual_seed(1)
    model, x = copy.deepcopy(model), torch.randn(4, 8, 12, 12).to(memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        with context(), torch.autocast("cpu", enabled=autocast):
            loss = model(x).float().sin().mean()
        loss.backward()
        optimizer.step()
    return [p.grad for p in model.parameters()], model.state_dict(), torch.get_rng_state()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_same_bits_statistics_and_random_state(name, autocast, layout):
    model = MODELS[name][0]()
    for prepare in (safe_ops.revert, safe_ops.convert):
        contexts = recompute, contextlib.nullcontext
        assert_same(*(train(prepare(model), c, autocast=autocast, layout=layout) for c in contexts))


@pytest.mark.parametrize("name", MODELS)
def test_keeps_less_and_convert_adds_no_more_than_its_masks(name):
    (make, share), x = MODELS[name], (torch.randn(16, 8, 12, 12),)
    model = make()
    stock, ours = (measure(model, x, {}, recomputes=r).kept.total() for r in (False, True))
    converted, both = (
        measure(safe_ops.convert(model), x, {}, recomputes=r).kept.total() for r in (False, True)
    )
    assert ours <= share * stock and both <= converted and both <= ours + stock / 32


@contextlib.contextmanager
def entering(*contexts):
    with contextlib.ExitStack() as undo:
        for context in contexts:
            undo.enter_context(context())
        yield


@pytest.mark.parametrize(
    "other",
    [
        safe_ops.protect,
        safe_ops.diagnose,
        save_on_cpu,
        recompute,
        lambda: safe_ops.patch(ops="all"),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_beside_other_blocks(other, order):
    model = MODELS["batch_norm_relu6"][0]()
    got = train(model, lambda: entering(*[recompute, other][::order]))
    assert_same(got, train(model, contextlib.nullcontext))


def test_protect_still_cures_and_the_gain_stays():
    model, x = MODELS["group_norm_gelu"][0](), torch.randn(16, 8, 12, 12)
    both = safe_ops.protect(recompute(model.forward))
    assert live_and_peak(lambda: both(x).sum())[0] < 0.45 * live_and_peak(lambda: model(x).sum())[0]
    y = torch.zeros(2, requires_grad=True)
    with recompute(), safe_ops.protect():
        (y @ torch.eye(2)).sigmoid().mul_(2).sum().backward()
    assert y.grad.tolist() == [0.5] * 2


def chain(x, weight, bias):
    hidden = x @ weight
    side = hidden.sin()  # This keeps hidden, and no backward reaches it.
    out = F.gelu(F.layer_norm(hidden * 2 + bias, (64,), bias=bias))
    return (out @ weight).square().sum(), hidden, out, side


def tensors():
    torch.manual_seed(0)
    return [torch.randn(*shape, requires_grad=True) for shape in ((32, 64), (64, 64), (64,))]


def on_a_thread(tensor):
    thread = threading.Thread(target=tensor.detach().zero_)
    thread.start()
    thread.join()


WRITES = {
    "in_place": lambda t: t.detach().mul_(3),
    "data": lambda t: t.data[:1].add_(1),
    "numpy": lambda t: t.detach().numpy().fill(7),
    "pointer": lambda t: ctypes.memset(t.data_ptr(), 0, 8),
    "thread": on_a_thread,
    "freed": lambda t: t.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("inside", [False, True])
def test_sources_may_be_overwritten(name, inside):
    def gradients(context, write):
        x, weight, bias = tensors()
        bias = nn.Parameter(bias.detach().clone(), requires_grad=False)
        with context():
            hidden = x @ weight
            side = hidden.sin()  # This keeps hidden, and no backward reaches it.
            out = F.gelu(hidden * 2 + bias)
            loss, targets = (out @ weight).square().sum(), (hidden, bias)
            for target in targets if inside else ():
                write(target)
        for target in () if inside else targets:
            write(target)
        return torch.autograd.grad(loss, [x, weight]), side

    assert_same(gradients(recompute, WRITES[name]), gradients(contextlib.nullcontext, id))


@pytest.mark.parametrize("name", [name for name in WRITES if name != "freed"])
@pytest.mark.parametrize("target", [0, 1, 2])
def test_write_before_the_save_is_not_lost(name, target):
    def gradients(context):
        x, weight, bias = tensors()
        with context():
            hidden = x @ weight
            side = hidden.sin()
            out = hidden + bias
            WRITES[name]((hidden, bias, out)[target])
            return torch.autograd.grad((out @ weight).sum(), weight), side

    assert_same(gradients(recompute), gradients(contextlib.nullcontext))


def test_dropped_tensor_has_stocks_check_unless_protected():
    def gradient(*contexts, writes=True):
        with contextlib.ExitStack() as blocks:
            for context in contexts:
                blocks.enter_context(context())
            loss, _, out, _ = chain(*(leaves := tensors()))
        out.detach().mul_(3) if writes else None
        return torch.autograd.grad(loss, leaves)

    with pytest.raises(RuntimeError, match=STOCK_ERROR):
        gradient(recompute)
    assert_same(gradient(safe_ops.protect, recompute), gradient(writes=False))


@pytest.mark.parametrize(
    "prepare",
    [
        lambda batch, x: batch.float() / 255,
        lambda batch, x: batch.add_(1).float(),
        lambda batch, x: x + batch[:1, :1].clone().float() + batch[0],
    ],
    ids=["cast", "in_place", "small"],
)
@pytest.mark.parametrize("one_block", [False, True])
def test_staging_buffer_that_is_refilled_through_an_older_view(prepare, one_block):
    def gradient(context):
        torch.manual_seed(0)
        layer, x, loss = nn.Linear(64, 4), nn.Parameter(torch.ones(256, 64)), 0
        with context() if one_block else contextlib.nullcontext():
            batch = torch.zeros(256, 64, dtype=torch.uint8)
            pointer = batch.data_ptr()  # A DLPack view is no more than this.
            for _ in range(2):
                fresh = torch.randint(200, (256, 64), dtype=torch.uint8)
                ctypes.memmove(pointer, fresh.data_ptr(), fresh.nbytes)
                with context():
                    loss = loss + layer(prepare(batch, x)).square().sum()
        return torch.autograd.grad(loss, layer.weight)

    assert_same(gradient(recompute), gradient(contextlib.nullcontext))


def test_kept_tensor_has_stocks_check_and_our_ops_may_overwrite_it():
    x, weight, _ = tensors()
    with recompute():
        outs = [(x @ weight).softmax(1) for _ in range(2)]
        safe_ops.relu(outs[0], inplace=True)
        outs[1].relu_()
    assert_same(
        *(torch.autograd.grad(y[:, 0].sum(), x) for y in (outs[0], (x @ weight).softmax(1).relu()))
    )
    with pytest.raises(RuntimeError, match=STOCK_ERROR):
        outs[1].sum().backward()


class Scribble(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0].mul_(2 * grad)


def test_backward_that_overwrites_a_rebuilt_tensor_spoils_no_other():
    def gradient(square):
        x, _, _ = tensors()
        hidden = x @ torch.eye(64)
        out = F.gelu(hidden).clone()
        return torch.autograd.grad(square(out).sum() + square(out).sum() + out.cos().sum(), x)

    assert_same(recompute(gradient)(Scribble.apply), gradient(torch.square))


def test_retained_partial_and_double_backwards():
    def derivatives():
        x, weight, bias = tensors()
        loss, _, out, _ = chain(x, weight, bias)
        parts = [torch.autograd.grad(loss, t, retain_graph=True) for t in (out, weight, out)]
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        return parts, first, torch.autograd.grad(first.square().sum(), [x, weight, bias])

    assert_same(recompute(derivatives)(), derivatives())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant):
    def gradients():
        x, weight, bias = tensors()
        out = F.silu(x @ weight)
        checkpoint(lambda t: chain(t, weight, bias)[0], out, use_reentrant=reentrant).backward()
        return x.grad, weight.grad, bias.grad

    assert_same(recompute(gradients)(), gradients())


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.grad,
        lambda f: lambda x: torch.autograd.grad(torch.func.vmap(f)(x[None]).sum(), x),
        pytest.param(
            lambda f: (
                lambda x: torch.autograd.grad(
                    torch.compile(f, backend="aot_eager", fullgraph=True)(x), x
                )
            ),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["grad", "vmap", "compile"],
)
def test_steps_aside(transform):
    x, weight, bias = tensors()
    run = transform(lambda t: chain(t, weight, bias)[0])
    assert_same(recompute(run)(x), run(x))


def test_memory_is_flat_and_needs_no_garbage_collection(no_collector):
    model, x = MODELS["batch_norm_relu6"][0](), torch.randn(2, 8, 12, 12)
    steps = 1000

    def work(count):
        for step in range(count):
            loss = model(x).sum()
            if step % 2:
                loss.backward()

    with recompute():
        work(4)
        gc.collect()
        objects = len(gc.get_objects())
        work(steps)
        assert len(gc.get_objects()) - objects < 50
        assert live_and_peak(lambda: work(3))[0] == 0


def test_long_chain_of_cheap_ops():
    x = torch.ones(4, requires_grad=True)

    def gradient():
        y = x
        for step in range(20_000):
            y = y.sin() if step % 50 == 0 else y + 1e-3
        return torch.autograd.grad(y.sum(), x)

    assert_same(recompute(gradient)(), gradient())


def test_stop_needs_a_start_and_reset_is_one():
    with pytest.raises(RuntimeError, match="recompute: stop"):
        recompute().stop()
    model, x = MODELS["group_norm_gelu"][0](), torch.randn(16, 8, 12, 12)
    stock = live_and_peak(lambda: model(x))[0]
    recompute().start()
    assert live_and_peak(lambda: model(x))[0] < 0.6 * stock
    safe_ops.reset()
    assert live_and_peak(lambda: model(x))[0] == stock
