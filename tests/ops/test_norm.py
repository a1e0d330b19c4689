"""batch_norm_act() and its modules. The oracle is stock's ops in float64."""

import copy
import itertools
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import safe_ops
from safe_ops import batch_norm_act
from safe_ops._kernels import backends, norms
from safe_ops._kernels.activations import NAMES, named
from safe_ops._ops.stock import batch_norm_act as stock

from ..harness import (
    DEVICE,
    DTYPES,
    STOCK_ERROR,
    TORCHSCRIPT,
    EmptyMode,
    assert_equal,
    needs_extension,
    saved_bytes,
)

each_activation = pytest.mark.parametrize("activation", NAMES)
LEARNED = ("input", "weight", "bias", "residual")
NODE = "SafeBatchNormActBackward"


@pytest.fixture
def native(backend):
    if backend in ("torch", "triton"):
        pytest.skip("this backend runs stock's norm")


def make(x, residual=False, wide=True, **options):
    dtype = torch.promote_types(x.dtype, torch.float32) if wide else x.dtype
    mean, var, weight, bias = (torch.randn(x.size(1), dtype=dtype) for _ in range(4))
    case = {"input": x, "running_mean": mean + x.mean().item(), "running_var": var.abs() + 0.5}
    case |= {"weight": weight, "bias": bias, "training": True, "negative_slope": -0.3}
    return {**case, "residual": torch.randn_like(x) if residual else None, **options}


def cloned(case, dtype=None, learned=LEARNED):
    return {
        name: value.to(dtype, copy=True).requires_grad_(name in learned)
        if torch.is_tensor(value)
        else value
        for name, value in case.items()
    }


def results(op, case, dtype=None, learned=LEARNED):
    case = cloned(case, dtype, learned)
    out = op(**case)
    grad = torch.arange(out.numel()).view(out.shape).mul(7).remainder(17).sub(8).div(8).to(out)
    leaves = {name: case[name] for name in learned if case[name] is not None}
    grads = dict(zip(leaves, torch.autograd.grad(out, list(leaves.values()), grad), strict=True))
    return {"out": out, **grads, **{k: v for k, v in case.items() if k.startswith("running")}}


def assert_as_accurate(got, case, learned=LEARNED, factor=1.5, stock=stock):
    """The root-mean-square error is stock's at most, give or take the last rounding."""
    theirs = results(stock, case, None, learned)
    with torch.device("cpu"):  # On CUDA, stock's hardswish has a float32 constant in float64 too.
        on_cpu = {name: v.cpu() if torch.is_tensor(v) else v for name, v in case.items()}
        exact = results(stock, on_cpu, torch.float64, learned)
    for name, value in exact.items():
        if value is None:
            continue
        assert (got[name].dtype, got[name].shape) == (theirs[name].dtype, theirs[name].shape)
        ours, stocks = ((r[name].cpu() - value).square().mean().sqrt() for r in (got, theirs))
        rounding = torch.finfo(got[name].dtype).eps * (100 if got[name].itemsize == 8 else 2)
        size = value.abs().max()
        if got[name].is_cuda and name in ("weight", "bias"):
            # A GPU sums in float32, as stock does there, so it rounds at its partial sums' size.
            size = max(size, (got["out"].numel() / value.numel()) ** 0.5)
        assert ours <= factor * stocks + rounding * size, name
    assert got["out"].stride() == theirs["out"].stride()


def inputs(dtype):
    yield torch.randn(37, 21, dtype=dtype)
    yield torch.randn(5, 19, 11, dtype=dtype).transpose(1, 2)
    yield torch.randn(3, 6, 7, 7, dtype=dtype)
    yield torch.randn(3, 24, 5, 4, dtype=dtype).contiguous(memory_format=torch.channels_last)
    yield torch.randn(2, 5, 3, 4, 3, dtype=dtype).contiguous(memory_format=torch.channels_last_3d)


@each_activation
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_is_as_accurate_as_stock(native, activation, dtype):
    for x, training, residual in itertools.product(inputs(dtype), (True, False), (True, False)):
        if (residual or not training) and named(activation, 0).is_smooth():
            continue  # That runs stock's activation.
        case = make(x, residual, x.dim() != 4, activation=activation, training=training)
        got = results(batch_norm_act, case)
        is_left_to_stock = x.is_cuda and x.dim() == 3  # Its strides are unusual.
        assert (got["out"].grad_fn.name() == NODE) != is_left_to_stock
        assert_as_accurate(got, case, factor=2.5)


@each_activation
def test_every_backend_gives_stocks_values_and_an_output_to_overwrite(backend, activation):
    case = make(torch.randn(3, 6, 5, 5), True, activation=activation)
    got = results(lambda **k: batch_norm_act(**k).mul_(2), case)
    torch.testing.assert_close(got, results(lambda **k: 2 * stock(**k), case), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("mean", [0, 500])
def test_large_mean_and_an_outlier_cost_no_accuracy_and_bits_repeat(
    native, two_threads, layout, mean
):
    for channels in (3, 16):
        x = (torch.randn(16, channels, 64, 64) + mean).contiguous(memory_format=layout)
        x[0, :, 0, 0] = 0
        case = make(x, activation="silu")
        got = results(batch_norm_act, case)
        assert_as_accurate(got, case, factor=1)
        assert_equal(got, results(batch_norm_act, case))


@each_activation
@pytest.mark.parametrize("training", [True, False])
def test_any_argument_may_be_frozen_or_absent(native, activation, training):
    for absent in [(), ("weight", "bias"), ("bias", "residual"), ("running_mean", "running_var")]:
        case = make(torch.randn(4, 5, 9), True, activation=activation, training=training)
        case |= dict.fromkeys(absent) if training or "running_var" not in absent else {}
        for learned in [(name,) for name in LEARNED if case[name] is not None]:
            assert_as_accurate(results(batch_norm_act, case, None, learned), case, learned, 3)


@each_activation
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("residual", [True, False])
def test_gradcheck_and_gradgradcheck(native, activation, training, residual):
    x = torch.randn(3, 2, 3, dtype=torch.float64)
    for learned in (LEARNED, ("input", "bias")):
        case = cloned(make(x, residual, activation=activation, training=training), None, learned)
        names = [name for name in learned if case[name] is not None]

        def op(*tensors, case=case, names=names):
            return batch_norm_act(**{**case, **dict(zip(names, tensors, strict=True))})

        leaves = [case[name] for name in names]
        assert torch.autograd.gradcheck(op, leaves, check_forward_ad=True, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(op, leaves)


def test_gradient_penalty_reaches_the_bias_as_in_stock(native):
    case, found = make(torch.randn(6, 3, 4)), []
    for op in (batch_norm_act, stock):
        given = cloned(case)
        (grad,) = torch.autograd.grad(op(**given).sum(), given["input"], create_graph=True)
        found.append(torch.autograd.grad(grad.square().sum(), [given["weight"], given["bias"]]))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@each_activation
def test_nan_and_infinity_spread_as_in_stock_and_stay_in_their_channel(native, activation):
    for x in inputs(torch.float32):
        x[1, 1], x[0, 3] = torch.nan, torch.inf
        case = make(x.nan_to_num(0, 0), activation=activation) | {"input": x}
        got, wanted = (results(op, case)["out"] for op in (batch_norm_act, stock))
        torch.testing.assert_close(got, wanted, equal_nan=True, atol=1e-4, rtol=1e-4)


def test_saves_the_input_and_at_most_a_mask(native):
    x = torch.randn(8, 4, 32, 32)
    for options, learned, share in [
        ({}, LEARNED, 1),
        ({"activation": "silu"}, LEARNED, 1),
        ({"residual": True}, LEARNED, 1 + 1 / 32),
        ({"training": False}, ("input", "bias"), 1 / 32),
    ]:
        case = cloned(make(x, **options), None, learned)
        assert 0 <= saved_bytes(lambda c=case: batch_norm_act(**c))[1] - share * x.nbytes < 200


def test_backward_leaves_a_shared_gradient_alone_and_checks_what_stock_checks(native):
    case = cloned(make(torch.randn(4, 3, 5), True))
    out, grad = batch_norm_act(**case), torch.ones(4, 3, 5)
    first = torch.autograd.grad(out, case["input"], grad, retain_graph=True)
    with torch.no_grad():
        for name in ("bias", "residual", "running_mean", "running_var"):
            case[name].add_(1)
    assert_equal(torch.autograd.grad(out, case["input"], grad), first)
    assert grad.eq(1).all()
    for name in ("input", "weight"):
        out = batch_norm_act(**case)
        case[name].detach().add_(1)
        with pytest.raises(RuntimeError, match=STOCK_ERROR):
            out.backward(grad)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": (1, 3)}, "Expected more than 1 value per channel"),
        ({"weight": (4,)}, "weight should contain 3 elements"),
        ({"running_var": (2,)}, "running_var should contain 3 elements"),
        ({"residual": (2, 2)}, "residual of shape"),
        ({"residual": 1.0}, "residual must be a Tensor"),
        ({"activation": "tanh"}, "activation must be one of"),
        ({"negative_slope": "x"}, "negative_slope must be a number"),
        ({"training": False, "running_var": None}, "running_var must be defined"),
    ],
)
def test_bad_input_is_refused_before_any_update(backend, change, message):
    case = make(torch.randn(4, 3))
    case |= {k: torch.ones(v) if isinstance(v, tuple) else v for k, v in change.items()}
    before = case["running_mean"].clone()
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        batch_norm_act(**case)
    assert_equal(case["running_mean"], before)


def test_odd_calls_go_to_stock(backend):
    for change in [
        {"input": torch.randn(0, 3, 2)},
        {"residual": torch.randn(3, 1)},
        {"residual": torch.randn(4, 3, 2, dtype=torch.float64)},
        {"weight": torch.randn(6)[::2]},
    ]:
        case = make(torch.randn(4, 3, 2)) | change
        assert_equal(batch_norm_act(**case), stock(**case), check_stride=True)


@pytest.mark.parametrize(
    "way",
    [
        safe_ops.protect,
        safe_ops.diagnose,
        safe_ops.recompute,
        safe_ops.patch,
        EmptyMode,
        torch.autograd.graph.save_on_cpu,
    ],
)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_other_features_change_no_bit(native, way, checkpointed):
    def twice(**case):
        def block(x):
            return batch_norm_act(**{**case, "input": x * 2}).square()

        return (
            checkpoint(block, case["input"], use_reentrant=False)
            if checkpointed
            else block(case["input"])
        )

    def inside(**case):
        with way():
            return twice(**case)

    for options in ({"residual": True}, {"activation": "silu", "training": False}):
        case = make(torch.randn(4, 3, 8, 8), **options)
        assert_equal(results(inside, case), results(twice, case))


def test_protect_keeps_the_input(native):
    def overwriting(**case):
        with safe_ops.protect():
            x = case["input"].clone()
            out = batch_norm_act(**{**case, "input": x})
            x.zero_()
        return out

    case = make(torch.randn(4, 3, 8))
    assert_equal(results(overwriting, case), results(batch_norm_act, case))


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_modules_follow_stock_through_training_and_eval(backend, dims, options):
    theirs = getattr(nn, f"BatchNorm{dims}d")(3, **options)
    ours = getattr(safe_ops, f"SafeBatchNormAct{dims}d")(3, **options, activation="leaky_relu")
    ours.load_state_dict(theirs.state_dict())
    for training in (True, True, False):
        x, residual = torch.randn(2, 4, 3, *[2] * dims)
        wanted = nn.functional.leaky_relu(theirs.train(training)(x) + residual)
        torch.testing.assert_close(ours.train(training)(x, residual), wanted)
        with pytest.raises(ValueError, match="D input"):
            ours(x.flatten())
    torch.testing.assert_close(ours.norm.state_dict(), theirs.state_dict())


def test_autocast_keeps_stocks_types(backend):
    conv, ours = nn.Conv2d(3, 4, 1), safe_ops.SafeBatchNormAct2d(4)
    with torch.autocast(DEVICE, torch.bfloat16):
        x = conv(torch.randn(2, 3, 5, 5))
        out, wanted = ours(x), nn.BatchNorm2d(4)(x).relu()
    torch.testing.assert_close(out, wanted)
    out.sum().backward()
    assert ours.norm.weight.grad.dtype == torch.float32


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("tool", ["compile", "export", "fx", "script", "trace"])
def test_graphs_hold_stocks_ops(tool):
    model, x = (
        nn.Sequential(safe_ops.SafeBatchNormAct2d(3, activation="relu6")),
        torch.randn(4, 3, 2, 2),
    )
    twin = copy.deepcopy(model)
    captured = {
        "compile": lambda: torch.compile(twin, fullgraph=True, backend="aot_eager"),
        "export": lambda: torch.export.export(twin, (x,)).module(),
        "fx": lambda: torch.fx.symbolic_trace(twin),
        "script": lambda: TORCHSCRIPT.script(twin),
        "trace": lambda: TORCHSCRIPT.trace(twin, x),
    }[tool]()
    torch.testing.assert_close(captured(x), model(x))
    assert "fused_norm" not in str(getattr(captured, "graph", ""))


@needs_extension
@pytest.mark.slow
def test_compiled_autograd_runs_the_nodes_with_several_gradients():
    from torch._dynamo import compiled_autograd

    def op(**case):
        return safe_ops.masked_fill(batch_norm_act(**case), torch.arange(5) > 2, 1.0)

    case = make(torch.randn(4, 3, 5), True)
    wanted, given = results(op, case), cloned(case)
    out = op(**given)
    grad = torch.arange(60).view(4, 3, 5).mul(7).remainder(17).sub(8).div(8)
    with compiled_autograd._enable(torch.compile(backend="eager")):
        out.backward(grad)
    assert_equal([given[name].grad for name in LEARNED], [wanted[name] for name in LEARNED])


def test_func_transforms(backend):
    def loss(op):
        return lambda x: op(x, None, None, training=True, activation="silu").square().sum()

    x = torch.randn(2, 5, 3)
    assert_equal(*(torch.vmap(torch.func.grad(loss(op)))(x) for op in (batch_norm_act, stock)))


@needs_extension
@pytest.mark.skipif(DEVICE != "cpu", reason="it breaks the CPU's check")
def test_failed_check_costs_only_the_norm(monkeypatch):
    def refuse(*_):
        raise RuntimeError("it disagrees")

    monkeypatch.setattr(norms, "check", refuse)
    case = make(torch.randn(4, 3))
    with pytest.warns(RuntimeWarning, match="stock's norms on cpu.*it disagrees"):
        got = results(batch_norm_act, case)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_equal(results(batch_norm_act, case), results(stock, case))
    assert got["out"].grad_fn.name() == "SafeMaskBackward"
    assert backends.backend_for(torch.device("cpu")).name == "cpp"


@needs_extension
def test_check_notices_a_wrong_kernel():
    class Skewed:
        def norm(self, activation, slope, source, momentum, eps, *rest):
            backends.extension().norm(activation, slope, source, momentum, 2 * eps, *rest)

    with pytest.raises(RuntimeError, match="disagrees with stock"):
        norms.check(Skewed(), torch.device("cpu"))
