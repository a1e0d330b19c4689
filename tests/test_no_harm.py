"""A program that stock runs correctly gives stock's bits under every feature, with no complaint."""

import collections
import contextlib
import ctypes
import dataclasses
import importlib
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import safe_ops
from safe_ops import InplaceError, diagnose, protect, recompute
from safe_ops._memory.allocations import live_and_peak

from .harness import DTYPES, assert_same, needs_native_engine
from .table import each_op, stock_of

pytestmark = pytest.mark.filterwarnings("error::safe_ops.StaleParameterWarning")
each_block = pytest.mark.parametrize("block", [protect, diagnose, recompute])
each_guard = pytest.mark.parametrize("guard", [protect, diagnose])


def as_stock(program, block):
    results = []
    for context in (block, contextlib.nullcontext):
        torch.manual_seed(0)
        with context():
            results.append(program())
    assert_same(*results)


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def function(forward, backward):
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (Function,), members).apply


@each_block
@pytest.mark.parametrize("reentrant", [False, True])
def test_kernel_that_only_asks_for_a_pointer_inside_a_checkpoint(extension, block, reentrant):
    def attend(x):
        scale, mask = torch.full((8,), 2.0), torch.ones(16, 16, dtype=torch.bool).tril()
        x = x * scale
        scale.data_ptr()
        return F.scaled_dot_product_attention(x, x, x, attn_mask=mask).tanh()

    def program():
        checkpoint(attend, x := leaf(2, 1, 16, 8), use_reentrant=reentrant).sum().backward()
        return x.grad

    as_stock(program, block)


@needs_native_engine
@needs_native_engine
@pytest.mark.parametrize("writes", [False, True])
def test_reading_a_source_through_numpy_costs_no_more_than_stock(writes):
    def program():
        hidden, weight, loss = leaf(256, 256), leaf(256, 256), 0
        for _ in range(4):
            before = hidden @ weight
            side = before.sin()  # This keeps before, and no backward reaches it.
            hidden, kept = (before / 64).exp().clone(), kept_alive.append(side)
            loss = loss + (hidden @ weight).sum()
            array = before.detach().numpy()
            array *= 1 + writes
        return torch.autograd.grad(loss, weight), kept

    peaks, kept_alive = [], []
    as_stock(program, recompute)
    for context in (recompute, contextlib.nullcontext):
        kept_alive.clear()
        with context():
            peaks.append(live_and_peak(program)[1])
    assert peaks[0] <= peaks[1] + 2**18


def fused_linear(x, weight):
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        weight.main_grad += (part := grad.t() @ x * x.gain)
        weight.grad = part if weight.grad is None else weight.grad + part
        return grad @ weight, None

    return function(lambda ctx, x, w: ctx.save_for_backward(x, w) or x @ w.t(), backward)(x, weight)


def accumulate(steps):
    weight, x = nn.Parameter(torch.randn(4, 4)), leaf(3, 4)
    weight.main_grad, hidden = torch.zeros(4, 4), x.sin()
    hidden.gain = 2
    loss = fused_linear(hidden, weight).sum() + fused_linear(hidden, weight).square().sum()
    if steps:
        weight.detach().mul_(3)
    loss.backward()
    return weight.grad, weight.main_grad, x.grad


@each_block
def test_backward_gets_the_parameter_that_was_saved(extension, block):
    as_stock(lambda: accumulate(False), block)


def test_copy_of_an_overwritten_parameter_passes_its_gradient_on(extension):
    wanted = accumulate(False)
    torch.manual_seed(0)
    with protect(parameters="allow"):
        assert_same(accumulate(True), wanted)


@contextlib.contextmanager
def setting(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


SETTINGS = {
    "dtype": lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
    "mkldnn": lambda: torch.backends.mkldnn.flags(enabled=False),
    "threads": lambda: setting(torch.set_num_threads, 3, torch.get_num_threads()),
    "denormals": lambda: setting(torch.set_flush_denormal, True, False),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_replay_runs_under_the_settings_of_the_forward(extension, name):
    def program():
        x, weight = leaf(301, 333), leaf(301, 333).double()
        with SETTINGS[name]():
            hidden = x.cumsum(0)
            places = (hidden * 9).long()
            side = hidden.sin(), weight[0] * places
            results = F.gelu(hidden), places / 7, hidden - hidden.mean(), hidden * 1e-42
            loss = sum((weight * result).sum() for result in results)
        return [torch.autograd.grad(loss, weight), side]

    as_stock(program, recompute)


def test_each_of_many_slices_does_not_rebuild_the_whole(extension):
    square = function(
        lambda ctx, x: ctx.save_for_backward(x) or x * x,
        lambda ctx, grad: 2 * grad * ctx.saved_tensors[0],
    )
    with recompute():
        hidden = leaf(64, 256).cumsum(0)
        whole = F.gelu(hidden)
        outs = [square(row) for row in whole.unbind()]
    memory = outs[0].grad_fn.saved_tensors[0].untyped_storage()
    assert memory is whole.untyped_storage()


LAYOUTS = [
    lambda x: x,
    lambda x: x.contiguous(memory_format=torch.channels_last),
    lambda x: x.transpose(1, 3).contiguous().transpose(1, 3),
    lambda x: x.repeat(1, 1, 1, 2)[..., ::2],
    lambda x: x[:, :1].clone(memory_format=torch.channels_last),
    lambda x: x.contiguous(memory_format=torch.channels_last)[0],
]


@pytest.mark.parametrize(
    "op",
    [
        F.relu,
        F.leaky_relu,
        F.hardtanh,
        F.dropout,
        lambda x: F.max_pool2d(x, 2),
        lambda x: F.avg_pool2d(x, 2),
    ],
)
def test_patched_op_lays_out_its_result_and_gradient_as_stock_does(extension, op):
    def program():
        strides = []
        for lay_input in LAYOUTS:
            out = op(x := lay_input(leaf(2, 3, 6, 4)))
            grads = [lay(torch.randn(out.shape)) for lay in LAYOUTS[: 4 if out.dim() == 4 else 1]]
            for grad in (*grads, torch.ones(()).expand(out.shape)):
                result = torch.autograd.grad(out, x, grad, retain_graph=True)[0]
                strides += [
                    [s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1]
                    for t in (out, result)
                ]
        return strides

    as_stock(program, lambda: safe_ops.patch(ops="all"))


def test_add_relu_in_place_on_a_transposed_view_sums_as_stock_does(extension):
    def gradient(op):
        torch.manual_seed(0)
        x, row = leaf(300, 200), leaf(300)
        return torch.autograd.grad(op((x * 1).t(), row).sin().sum(), [x, row])

    ours = gradient(lambda x, row: safe_ops.add_relu(x, row, inplace=True))
    assert_same(ours, gradient(lambda x, row: x.add_(row).relu_()))


def test_output_of_a_function_keeps_its_strides(extension):
    def program():
        reverse = function(lambda ctx, x: x.view_as(x), lambda ctx, grad: -grad)
        loss = F.gelu(reverse(((x := leaf(40, 130)) * 1)[:, ::2])).sum()
        return loss, torch.autograd.grad(loss, x)

    as_stock(program, protect)


@dataclasses.dataclass
class Box:
    tensor: torch.Tensor


Pair = collections.namedtuple("Pair", "tensor other")
NESTS = {
    "itself": (lambda t: t, lambda kept: kept),
    "namedtuple": (lambda t: Pair(t, 1), lambda kept: kept.tensor),
    "ordered_dict": (lambda t: collections.OrderedDict(a=t), lambda kept: kept["a"]),
    "default_dict": (lambda t: collections.defaultdict(list, a=[t]), lambda kept: kept["a"][0]),
    "deque": (lambda t: collections.deque([t]), lambda kept: kept[0]),
    "dataclass": (Box, lambda kept: kept.tensor),
    "namespace": (lambda t: types.SimpleNamespace(a=t), lambda kept: kept.a),
    "torchs_own": (lambda t: torch.return_types.max((t, t.long())), lambda kept: kept.values),
    "long_list": (lambda t: [*torch.ones(99), t], lambda kept: kept[-1]),
}


@pytest.mark.parametrize("nest", NESTS)
@pytest.mark.parametrize("inplace", [False, True])
def test_result_that_a_ctx_keeps(extension, nest, inplace):
    def forward(ctx, x):
        ctx.mark_dirty(*[x] * inplace)
        ctx.kept = NESTS[nest][0](out := x.exp_() if inplace else x.exp())
        return out

    exp = function(forward, lambda ctx, grad: grad * NESTS[nest][1](ctx.kept))
    x = leaf(4)
    with diagnose():
        assert_same(torch.autograd.grad(exp(x * 1).sum(), x)[0], x.exp())
    with protect():
        assert_same(torch.autograd.grad(exp(x * 1).mul_(2).sum(), x)[0], 2 * x.exp())
    with pytest.raises(InplaceError, match=r"ctx\.kept"), diagnose():
        exp(x * 1).mul_(2).sum().backward()


@needs_native_engine
@pytest.mark.parametrize("spoilt", [None, 10, 150])
def test_functions_that_share_a_growing_list(monkeypatch, spoilt):
    def forward(ctx, x, history):
        history.append(x.tanh())
        ctx.history, ctx.place = history, len(history) - 1
        return history[-1].clone()

    tanh = function(forward, lambda ctx, g: (g * (1 - ctx.history[ctx.place] ** 2), None))

    def gradient(spoilt):
        torch.manual_seed(0)
        state, history = (x := leaf(4)), []
        for step in range(200):
            state = tanh(state, history)
            if step == spoilt:
                history[-5].zero_()
        return torch.autograd.grad(state.sum(), x)

    with protect() as guard:
        packed, pack = [], guard._policy.pack
        monkeypatch.setattr(
            guard._policy, "pack", lambda *a, **k: packed.append(1) or pack(*a, **k)
        )
        got = gradient(spoilt)
    assert_same(got, gradient(None))
    assert len(packed) < 1000  # Once for each Function would be 20,000.


def test_code_outside_a_block_is_not_judged_while_an_old_graph_lives(extension):
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x @ weight

    with protect():
        old = leaf(3).sin()
    masked = function(forward, lambda ctx, grad: (grad @ ctx.weight.t(), None))
    weight, x = nn.Parameter(torch.randn(4, 4)), leaf(3, 4)
    loss = masked(x, weight).sum()
    with torch.no_grad():
        weight.mul_(1)
    loss.backward()
    assert_same(x.grad, torch.ones(3, 4) @ weight.t())
    assert old.grad_fn


@each_guard
def test_parameters_may_be_swapped_after_they_were_rebound(extension, guard):
    layer, other = nn.Linear(4, 4), nn.Parameter(torch.ones(4, 4))
    with guard():
        graph = leaf(3).sin()
        layer(torch.ones(4)).sum().backward()
        layer.weight.data = layer.weight.data.clone()
        torch.utils.swap_tensors(layer.weight, other)
    assert layer.weight.sum() == 16 and graph.grad_fn


def test_diagnose_tells_rounding_from_changed_state(extension):
    def log_det(x):
        return torch.linalg.eigvalsh(x @ x.T).log().sum()

    def program(run=log_det, change=lambda: None, **options):
        loss = checkpoint(run, x := leaf(16, 16), use_reentrant=True, **options).sum()
        change()
        loss.backward()
        return x.grad

    as_stock(program, diagnose)
    state = {"scale": 2.0}
    for arguments, options in [
        ((lambda x: x * state["scale"], lambda: state.update(scale=2.01)), {}),
        ((lambda x: F.dropout(x),), {"preserve_rng_state": False}),
    ]:
        with pytest.raises(InplaceError, match="first result that differs"), diagnose():
            program(*arguments, **options)


def test_strides_that_interleave_do_not_overlap(backend):
    def program(relu):
        torch.manual_seed(0)
        base = (x := leaf(9)) * 1
        relu(base.as_strided((3, 2), (2, 3)), inplace=True)
        return base, torch.autograd.grad(base.sin().sum(), x)

    assert_same(program(safe_ops.relu), program(F.relu), zero_signs=False)


@each_op()
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_denormals_are_flushed_where_stock_flushes_them(extension, op, dtype):
    x = (
        (torch.arange(-48, 48, dtype=torch.float64) * torch.finfo(dtype).tiny / 64)
        .to(dtype)
        .view(3, 32)
    )
    operands, outs = op.operands(x), []
    with setting(torch.set_flush_denormal, True, False):
        for run in (op, lambda *args: stock_of(op, *args, inplace=False)):
            torch.manual_seed(0)
            outs.append(run(x.clone().requires_grad_(), *operands).detach())
    assert_same(*outs, zero_signs=False)


@pytest.mark.parametrize("make", [lambda: nn.Conv1d(2, 2, 3), lambda: nn.AvgPool1d(2)])
def test_converted_layer_under_a_mode_that_adds_a_trained_factor(extension, make):
    class Scale(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is F.conv1d:
                return func(args[0], args[1] * gain, *args[2:])
            return (
                func(*args, **kwargs or {}) * gain
                if func is F.avg_pool1d
                else func(*args, **kwargs or {})
            )

    layer, gain, x = make().requires_grad_(False), leaf(()), leaf(1, 2, 9)
    with Scale():
        outs = [layer(x).sum(), safe_ops.convert(layer)(x).sum()]
    assert_same(*(torch.autograd.grad(out, [gain, x]) for out in outs))


def test_memory_that_a_function_writes_again_is_no_source(extension):
    """So does a CUDA graph, whose replay no hook sees."""
    static = torch.zeros(64, 64, dtype=torch.bfloat16)
    pointer = static.data_ptr()

    def replay(ctx, x):
        fresh = x.bfloat16()
        ctypes.memmove(pointer, fresh.data_ptr(), fresh.nbytes)
        return static.detach()

    def program():
        graphed, weight = function(replay, lambda ctx, grad: grad.float()), leaf(64, 64)
        loss = sum((graphed(leaf(64, 64)).float() @ weight).square().sum() for _ in range(2))
        return torch.autograd.grad(loss, weight)

    as_stock(program, recompute)


@pytest.mark.slow
def test_compiled_autograd_after_an_eager_forward(extension):
    def program(compiles):
        torch.manual_seed(0)
        x = leaf(2, 9, 4, 4)
        out = safe_ops.relu_max_pool2d(safe_ops.scatter_onehot(safe_ops.leaky_relu(x, slope), 1), 2)
        loss = safe_ops.scatter_onehot(safe_ops.relu(out).add_(1), hard=True).mul(out).sum()
        compiler = importlib.import_module("torch._dynamo.compiled_autograd")._enable(
            torch.compile(backend="aot_eager")
        )
        with compiler if compiles else contextlib.nullcontext():
            loss.backward()
        return x.grad

    for slope in (0.1, -0.5):  # noqa: B007  The second must not get the first's cached graph.
        assert_same(program(True), program(False), zero_signs=False)


@pytest.mark.slow
def test_add_relu_of_one_tensor_twice_compiles(extension):
    x = leaf(4, 3)
    out = torch.compile(lambda t: safe_ops.add_relu(t, t), backend="aot_eager", fullgraph=True)(x)
    assert_same(torch.autograd.grad(out.sum(), x)[0], 2.0 * (x > 0))


@each_block
@pytest.mark.parametrize(
    "kept", [None, 0, "text", [], [None], {}, (), range(3), torch.float32], ids=str
)
def test_function_may_keep_any_value_in_its_ctx(extension, block, kept):
    double = function(
        lambda ctx, x: setattr(ctx, "kept", kept) or x * 2,
        lambda ctx, grad: grad * (2 if ctx.kept is kept else 0),
    )

    def program():
        x = leaf(3)
        return torch.autograd.grad(double(x).sum(), x)

    as_stock(program, block)


class Strict(torch.Tensor):
    """Like torch's ExpandedWeight, it refuses every function, even a look at its layout."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        raise TypeError(f"{func} was called on a tensor that allows nothing")


@each_block
@pytest.mark.parametrize("saves", [False, True])
def test_function_may_take_a_subclass_that_allows_nothing(extension, block, saves):
    def forward(ctx, x, weight):
        ctx.weight = weight
        ctx.save_for_backward(*[weight] * saves)
        with torch._C.DisableTorchFunctionSubclass():
            return (x * weight).view(-1)

    def backward(ctx, grad):
        with torch._C.DisableTorchFunctionSubclass():
            return grad * (ctx.saved_tensors[0] if saves else ctx.weight), None

    def program():
        x, weight = leaf(3), torch.Tensor._make_subclass(Strict, torch.randn(3))
        return torch.autograd.grad(function(forward, backward)(x, weight).sum(), x)

    as_stock(program, block)
