"""group_norm_act(). The oracle is stock's ops in float64."""

import contextlib

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import safe_ops
from safe_ops import group_norm_act
from safe_ops._kernels import backends
from safe_ops._kernels.activations import named
from safe_ops._ops import norm
from safe_ops._ops.stock import group_norm_act as stock

from ..harness import DEVICE, DTYPES, STOCK_ERROR, TORCHSCRIPT, assert_equal, saved_bytes
from .test_norm import assert_as_accurate, cloned, each_activation, native, results  # noqa: F401

LEARNED = ("input", "weight", "bias")
NODE = "SafeGroupNormActBackward"
LAST = torch.channels_last


def make(x, groups, wide=False, **options):
    dtype = torch.promote_types(x.dtype, torch.float32) if wide else x.dtype
    weight, bias = torch.randn(2, x.size(1), dtype=dtype)
    case = {"input": x, "num_groups": groups, "weight": weight, "bias": bias}
    return {**case, "negative_slope": -0.3, **options}


def check(case, learned=LEARNED, factor=2.5):
    got = results(group_norm_act, case, None, learned)
    # Stock's gradient of the bias alone does not read the input, so no slope is found from that.
    is_apart = learned == ("bias",) and named(case.get("activation", "relu"), 0).is_smooth()
    assert (
        got["out"].grad_fn.next_functions[0][0] if is_apart else got["out"].grad_fn
    ).name() == NODE
    assert_as_accurate(got, case, learned, factor, stock)
    return got


def inputs(dtype):
    yield torch.randn(5, 12, 37, dtype=dtype), 4
    yield torch.randn(5, 19, 6, dtype=dtype).transpose(1, 2), 1
    yield torch.randn(3, 6, 7, 7, dtype=dtype), 6
    yield torch.randn(1, 24, 5, 4, dtype=dtype).contiguous(memory_format=LAST), 8
    yield torch.randn(3, 35, 5, 4, dtype=dtype).contiguous(memory_format=LAST), 5
    yield (
        torch.randn(2, 6, 3, 4, 3, dtype=dtype).contiguous(memory_format=torch.channels_last_3d),
        2,
    )
    yield torch.randn(2, 4, 2, 3, 2, 2, dtype=dtype), 2


@each_activation
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.usefixtures("native")
def test_is_as_accurate_as_stock(activation, dtype):
    for x, groups in inputs(dtype):
        check(make(x, groups, x.dim() == 4 and x.is_cpu, activation=activation))


@each_activation
@pytest.mark.parametrize("shape", [(3, 6), (3, 6, 1, 1), (3, 6, 2), (3, 6, 5, 5), (0, 6, 9)])
def test_every_backend_gives_stocks_values_and_an_output_to_overwrite(backend, activation, shape):
    case = make(torch.randn(shape, dtype=torch.float64), 2, activation=activation)
    got = results(lambda **k: group_norm_act(**k).mul_(2), case, None, LEARNED)
    torch.testing.assert_close(got, results(lambda **k: 2 * stock(**k), case, None, LEARNED))


@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST])
@pytest.mark.parametrize(("samples", "groups"), [(1, 1), (3, 4), (4, 16)])
@pytest.mark.usefixtures("native", "two_threads")
def test_large_mean_costs_no_accuracy_and_bits_repeat(layout, samples, groups):
    x = (torch.randn(samples, 16, 96, 96) + 500).contiguous(memory_format=layout)
    x[:, :, 0, 0] = 0
    case = make(x, groups, activation="silu")
    assert_equal(check(case, factor=1), results(group_norm_act, case, None, LEARNED))


@each_activation
@pytest.mark.usefixtures("native")
def test_any_argument_may_be_frozen_and_the_parameters_absent(activation):
    case = make(torch.randn(4, 6, 9), 3, activation=activation)
    for name in LEARNED:
        check(case, (name,), 3)
    check(case | {"bias": None}, ("input", "weight"), 3)
    check(case | {"weight": None, "bias": None}, ("input",), 3)


@each_activation
@pytest.mark.parametrize(("shape", "groups"), [((2, 4, 6), 2), ((2, 2, 2, 3), 2)])
@pytest.mark.usefixtures("native")
def test_gradcheck_and_gradgradcheck(activation, shape, groups):
    x = torch.randn(shape, dtype=torch.float64)
    case = cloned(make(x.contiguous(memory_format=LAST) if x.dim() == 4 else x, groups))

    def op(x, *parameters):
        return group_norm_act(x, groups, *parameters, activation=activation)

    leaves = [case[name] for name in LEARNED]
    assert op(*leaves).grad_fn.name() == NODE
    for given in (leaves, leaves[:1]):
        assert torch.autograd.gradcheck(op, given, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(op, given)


@each_activation
@pytest.mark.usefixtures("native")
def test_nan_stays_in_its_sample_and_group(activation):
    for x, groups in inputs(torch.float32):
        x[0, 1] = torch.nan
        case = make(x, groups, activation=activation)
        got, wanted = (results(op, case, None, ("input",)) for op in (group_norm_act, stock))
        for name in ("out", "input"):
            assert_equal(got[name].isnan(), wanted[name].isnan())


@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((2, 1, 4, 5), (20, 1, 5, 1)),
        ((2, 4, 1, 9), (36, 1, 36, 4)),
        ((1, 4, 4, 5), (7, 1, 20, 4)),
        ((1, 4, 4, 5), (7, 20, 5, 1)),
        ((2, 4, 4, 5), (160, 1, 40, 8)),
        ((2, 4, 4, 5), (20, 40, 1, 4)),
        ((2, 4, 4, 5), (0, 20, 5, 1)),
    ],
)
def test_result_has_stocks_strides(backend, shape, strides):
    x = torch.randn(400).as_strided(shape, strides)
    got, wanted = group_norm_act(x, 1), stock(x, 1)
    torch.testing.assert_close(got, wanted, check_stride=True)


@each_activation
@pytest.mark.usefixtures("native")
def test_saves_the_input_and_the_statistics(activation):
    case = cloned(make(torch.randn(4, 8, 32, 32), 2, activation=activation))
    assert 1 <= saved_bytes(lambda: group_norm_act(**case))[1] / case["input"].nbytes < 1.01


@pytest.mark.usefixtures("native")
def test_input_may_be_overwritten_where_stock_saves_a_copy():
    leaf = torch.randn(2, 9, 4, requires_grad=True)
    out = group_norm_act(x := (leaf * 1).transpose(1, 2), 2)
    x.add_(1)
    wanted = stock(leaf.transpose(1, 2), 2)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), leaf) for y in (out, wanted))
    )
    out = group_norm_act(x := leaf.view(2, 4, 9) * 1, 2)
    x.add_(1)
    with pytest.raises(RuntimeError, match=STOCK_ERROR):
        out.sum().backward()


@pytest.mark.parametrize(
    "change",
    [
        {"num_groups": 3},
        {"num_groups": 0},
        {"num_groups": -2},
        {"num_groups": None},
        {"num_groups": 2.0},
        {"input": (4,)},
        {"weight": (3,)},
        {"bias": (2, 2)},
        {"eps": None},
    ],
    ids=str,
)
def test_bad_input_gets_stocks_error(backend, change):
    case = make(torch.randn(2, 4, 9), 2)
    case |= {k: torch.ones(v) if isinstance(v, tuple) else v for k, v in change.items()}
    with pytest.raises((RuntimeError, TypeError, ZeroDivisionError)) as wanted:
        stock(**case)
    with pytest.raises(wanted.type) as got:
        group_norm_act(**case)
    assert str(got.value) == str(wanted.value)


def test_autocast_keeps_stocks_types(backend):
    case = make(torch.randn(2, 4, 5, 5).bfloat16(), 2, True, activation="silu")
    with torch.autocast(DEVICE, torch.bfloat16):
        got, wanted = (results(op, case, None, LEARNED) for op in (group_norm_act, stock))
    torch.testing.assert_close(got, wanted, atol=0.1, rtol=0.05)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.skipif(torch.version.cuda is None, reason="this torch has no CUDA autocast")
def test_tensors_for_a_gpu_are_cast_as_by_stock(monkeypatch, autocast, dtype):
    monkeypatch.setattr(backends, "groups_keep_layout", lambda _: False)
    with FakeTensorMode(), contextlib.ExitStack() as undo:
        undo.callback(torch.set_autocast_enabled, "cuda", False)
        torch.set_autocast_enabled("cuda", autocast)
        x = torch.empty(2, 4, 3, 3, dtype=dtype, device="cuda")
        read, weight = norm.as_cuda_reads(x, None)
        assert (read.dtype, weight) == (F.group_norm(x, 2).dtype, None)


@pytest.mark.parametrize("way", [safe_ops.protect, safe_ops.recompute, safe_ops.patch])
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST])
@pytest.mark.usefixtures("native")
def test_other_features_change_no_bit(way, checkpointed, layout):
    def plain(**case):
        def block(x):
            return group_norm_act(**{**case, "input": x * 2}).square()

        x = case["input"]
        return checkpoint(block, x, use_reentrant=False) if checkpointed else block(x)

    def inside(**case):
        with way():
            return plain(**case)

    case = make(torch.randn(3, 4, 8, 8).contiguous(memory_format=layout), 2, activation="mish")
    assert_equal(*(results(op, case, None, LEARNED) for op in (inside, plain)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("tool", ["compile", "export", "fx", "script", "vmap"])
def test_graphs_and_transforms_get_stocks_ops(tool):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return group_norm_act(x, 2, activation="gelu_tanh")

    x = torch.randn(3, 4, 9)
    captured = {
        "compile": lambda: torch.compile(Layer(), fullgraph=True, backend="aot_eager"),
        "export": lambda: torch.export.export(Layer(), (x,)).module(),
        "fx": lambda: torch.fx.symbolic_trace(Layer()),
        "script": lambda: TORCHSCRIPT.script(Layer()),
        "vmap": lambda: lambda x: torch.vmap(Layer())(x[None])[0],
    }[tool]()
    torch.testing.assert_close(captured(x), stock(x, 2, activation="gelu_tanh"))
    assert "fused_norm" not in str(getattr(captured, "graph", ""))
