import copy
import gc
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import safe_ops
from safe_ops import fuse, revert
from safe_ops._autograd import graph
from safe_ops._fusion import calls, norms
from safe_ops._memory.allocations import live_and_peak

from ..harness import (
    BACKENDS,
    DEVICE,
    ROOT,
    TORCHSCRIPT,
    assert_equal,
    measure,
    needs_native_engine,
    use_backend,
)

pytestmark = pytest.mark.skipif(BACKENDS[0] in ("torch", "triton"), reason="it needs the extension")


@pytest.fixture(autouse=True)
def _on_the_device():
    with torch.device(DEVICE):
        yield


class Residual(nn.Module):
    """Laid out as torchvision's block is, with one ReLU that is called twice."""

    def __init__(self, downsample=None):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.bn1, self.bn2 = nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.relu, self.downsample, self.drops = nn.ReLU(inplace=True), downsample, False

    def forward(self, x):
        identity = x
        out = self.conv2(self.relu(self.bn1(self.conv1(x))))
        out = self.bn2(out)
        if self.drops and self.training:
            out = out * 0.5
        if self.downsample is not None:
            identity = self.downsample(x)
        out += identity
        return self.relu(out)


def block(forward, **children):
    model = type("Block", (nn.Module,), {"forward": forward})()
    for name, child in {"bn": nn.BatchNorm2d(4), **children}.items():
        setattr(model, name, child)
    return model


def pair(activation=nn.ReLU):
    return nn.Sequential(nn.BatchNorm2d(4), activation())


def step(model, call=None):
    """Its results, and for each norm that ran on our kernels whether its activation ran with it."""
    torch.manual_seed(1)
    x = torch.randn(3, 4, 5, 5, dtype=torch.float64, requires_grad=True)
    with calls.recording() as records:
        out = (call or model)(x * 1)
    grads = torch.autograd.grad(
        out, [x, *model.parameters()], torch.randn_like(out), allow_unused=True
    )
    return (out, [g for g in grads if g is not None], model.state_dict()), list(records.values())


def check(model, fused, change=lambda model: None):
    theirs = model.double()
    ours = fuse(copy.deepcopy(theirs))
    for layer in theirs.modules() if DEVICE == "cuda" and theirs.training else ():
        if type(layer) is nn.Hardswish:  # CUDA's has a float32 constant in float64 too.
            layer.forward = lambda z: z * F.relu6(z + 3) / 6
    step(ours), step(theirs)
    change(ours), change(theirs)
    (got, joined), (wanted, _) = step(ours), step(theirs)
    assert sum(joined) == fused
    torch.testing.assert_close(got, wanted, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    "activation",
    [
        nn.ReLU,
        nn.ReLU6,
        nn.LeakyReLU,
        nn.SiLU,
        nn.Hardswish,
        safe_ops.SafeReLU6,
        nn.Hardtanh,
        lambda: nn.Threshold(0.5, 2),
    ],
)
@pytest.mark.parametrize("training", [True, False])
def test_sequential_neighbours(activation, training):
    check(pair(activation).train(training), 1)


@pytest.mark.parametrize(
    "function", [F.relu, F.relu6, F.leaky_relu, F.silu, F.hardswish, torch.relu, safe_ops.relu]
)
def test_functions(function):
    check(block(lambda self, x: function(self.bn(x))), 0)


@pytest.mark.parametrize(
    "options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
@pytest.mark.parametrize("training", [True, False])
def test_the_norms_options(options, training):
    check(nn.Sequential(nn.BatchNorm2d(4, **options), nn.ReLU()), 1, lambda m: m.train(training))


def test_other_dimensions_residuals_and_nesting():
    check(nn.Sequential(nn.Flatten(2), nn.BatchNorm1d(4), nn.Identity(), nn.ReLU()), 1)
    check(nn.Sequential(nn.Unflatten(2, (5, 1)), nn.BatchNorm3d(4), nn.SiLU()), 1)
    check(nn.Sequential(nn.Sequential(nn.BatchNorm2d(4)), nn.ReLU()), 0)
    check(Residual(), 0)
    check(Residual(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))), 0)
    check(block(lambda self, x: F.leaky_relu(x + self.bn(x), 0.3, inplace=True)), 0)
    check(safe_ops.convert(Residual()), 0)


def test_each_norm_runs_on_our_kernels_and_a_sums_relu_may_be_overwritten():
    model = fuse(Residual(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)))).double()
    stock = revert(copy.deepcopy(model))
    wanted = step(stock, lambda x: stock(x) + 1)
    torch.testing.assert_close(step(model, lambda x: model(x).add_(1))[0][1][0], wanted[0][1][0])
    out = model(torch.randn(3, 4, 5, 5, dtype=torch.float64))
    names = [node.name() for node in graph.walk([out.grad_fn], set())]
    assert names.count("SafeBatchNormActBackward") == 3


def test_only_the_container_runs_a_pair_as_one_op():
    model, x = fuse(pair()), torch.randn(3, 4, 5, 5)
    assert model(x).grad_fn.name() == "SafeBatchNormActBackward"
    assert model[0](x).min() < 0
    assert model[1](model[0](x)).grad_fn.name() == "SafeMaskBackward"


def _second_user(self, x):
    y = self.bn(x)
    return F.relu(y) + y


def _adds_into_the_residual(self, x):
    kept = x * 2
    out = kept
    out += self.bn(x)
    return F.relu(out) + kept


def _broadcasts(self, x):
    row = x.mean(0)
    return F.relu(self.bn(x) + row)


def _shares_a_norm(self, x):
    y = x * 3
    return F.relu(self.bn(x) + self.bn(y))


class Doubled(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


class Shifted(nn.ReLU):
    def forward(self, x):
        return super().forward(x - 1)


def test_other_uses_of_the_norms_output():
    check(block(_second_user), 0)
    for forward in (_adds_into_the_residual, _broadcasts, _shares_a_norm):
        check(block(forward), 0)
    check(block(lambda self, x: F.silu(self.bn(x) + x)), 0)
    with pytest.warns(RuntimeWarning, match="no subclass"):
        check(nn.Sequential(Doubled(4), nn.ReLU()), 0)
    check(pair(Shifted), 0)
    check(pair(nn.Tanh), 0)
    norm = nn.BatchNorm2d(4)
    check(nn.Sequential(norm, nn.ReLU(), norm, nn.Tanh()), 0)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "drops", True),
        lambda m: setattr(m.eval(), "drops", True),
        lambda m: setattr(m, "relu", nn.Tanh()),
        lambda m: setattr(m, "downsample", nn.Dropout()),
        lambda m: setattr(m.relu, "forward", torch.sin),
        lambda m: setattr(m.bn1, "forward", torch.sin),
        lambda m: m.bn1.register_forward_hook(lambda _, x, y: y * 2),
        lambda m: m.bn2.register_forward_pre_hook(lambda _, x: x[0].sin()),
        lambda m: m.relu.register_forward_pre_hook(lambda _, x: x[0] - 1),
        lambda m: (
            m.bn1.register_full_backward_hook(lambda *_: None) and setattr(m.relu, "inplace", False)
        ),
        lambda m: m.register_forward_hook(lambda _, x, y: y * 2),
        lambda m: nn.utils.parametrize.register_parametrization(m.bn1, "weight", nn.Tanh()),
    ],
)
def test_a_later_change_gives_the_unfused_models_result(change):
    check(Residual(), 0, change)


def test_whatever_watches_every_call_sees_tensors(monkeypatch):
    class Watching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    with nn.modules.module.register_module_forward_hook(lambda _, x, y: y + 1):
        check(pair(), 0)
    with Watching():
        check(pair(), 0)
    for owner, name, replacement in [
        (F, "relu", lambda x, inplace: x.clamp_min(0.5)),
        (nn.ReLU, "forward", lambda self, x: x.sin()),
        (F, "batch_norm", lambda x, *_: x.sin()),
    ]:
        with monkeypatch.context() as patching:
            patching.setattr(owner, name, replacement)
            check(pair(), 0)
    check(pair(), 1)


def test_errors_are_stocks():
    for x, message in [
        (torch.ones(2, 4), "expected 4D"),
        (torch.ones(1, 4, 1, 1), "more than 1 value"),
    ]:
        with pytest.raises(ValueError, match=message):
            fuse(pair())(x)


def test_types_and_keys_stay_and_revert_undoes_it():
    model = Residual().double()
    wanted, layout = step(copy.deepcopy(model))[0], repr(model)
    assert fuse(model, exclude="bn2") is model and repr(model) == layout
    assert step(copy.deepcopy(model))[1] == [False]
    assert_equal(step(revert(model)), (wanted, []))
    gc.collect()
    assert nn.BatchNorm2d not in norms._marks
    assert not hasattr(nn.Sequential.forward, "__wrapped__") or list(norms._marks)
    with pytest.warns(RuntimeWarning, match="no norm that it covers"):
        fuse(nn.SyncBatchNorm(4))
    with pytest.raises(ValueError, match="fuse: exclude names 'bn3'"):
        fuse(model, exclude="bn3")


def test_survives_copies_and_pickles():
    model = fuse(Residual().double())
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded):
        assert step(twin)[1] == [False] * 2


def test_format_4_loads():
    stored = torch.load(ROOT / "tests/stored/modules-v4.pt", DEVICE, weights_only=False)
    assert len(step(stored["fused"].double())[1]) == 1
    out = stored["norm"].eval()(stored["input"])
    torch.testing.assert_close(out, stored["output"])


def test_neither_convert_nor_the_patch_fuses():
    with safe_ops.patch(ops="all"):
        assert step(safe_ops.convert(pair().double()))[1] == []


@pytest.mark.parametrize("way", [safe_ops.recompute, safe_ops.protect, safe_ops.diagnose])
@pytest.mark.parametrize("reentrant", [None, False])
def test_guards_recompute_and_checkpoints_change_no_bit(way, reentrant):
    model = fuse(nn.Sequential(Residual(), Residual()).double())
    twin = copy.deepcopy(model)

    def call(x):
        with way():
            return twin(x) if reentrant is None else checkpoint(twin, x, use_reentrant=reentrant)

    (got, count), (wanted, _) = step(twin, call), step(model)
    assert_equal(got[:2], wanted[:2])
    assert count == [False] * 4


@needs_native_engine
def test_recompute_drops_the_output():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), *pair(nn.SiLU), nn.Conv2d(4, 4, 1))
    x = torch.randn(8, 4, 16, 16, requires_grad=True)
    fuse(model)(x)
    alone, both = (measure(model, (x,), {}, recomputes=r).kept.total() for r in (False, True))
    assert alone > 3 * x.nbytes and alone - both == x.nbytes


@needs_native_engine
def test_recompute_rebuilds_the_output_from_the_models_input():
    model = nn.Sequential(*pair(nn.SiLU), nn.Conv2d(4, 4, 1))
    x = torch.randn(8, 4, 16, 16, requires_grad=True)
    fuse(model)(x)
    alone, both = (measure(model, (x,), {}, recomputes=r).kept.total() for r in (False, True))
    assert both < 1.1 * x.nbytes < 2 * x.nbytes < alone


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracers_get_the_stock_model():
    model, x = fuse(nn.Sequential(*pair(), Residual(pair()))).eval(), torch.randn(2, 4, 5, 5)
    wanted = revert(copy.deepcopy(model))(x)
    for captured in (
        torch.compile(model, fullgraph=True, backend="eager"),
        torch.export.export(model, (x,)).module(),
        torch.fx.symbolic_trace(model),
        TORCHSCRIPT.script(model),
    ):
        assert_equal(captured(x), wanted)


def test_with_no_extension_it_changes_nothing():
    use_backend("torch")
    check(Residual(), 0)


def _with(change):
    model = pair()
    change(model[0])
    return model


@pytest.mark.parametrize(
    "model",
    [
        lambda: _with(lambda norm: delattr(norm.eval(), "num_batches_tracked")),
        lambda: _with(lambda norm: setattr(norm, "training", 1)),
        lambda: pair(lambda: nn.Hardtanh(0, 6)),
    ],
)
def test_unusual_layers_run_as_in_stock(model):
    check(model(), 1)


def test_sparse_residual_goes_to_stock():
    def forward(self, x):
        return F.relu(self.bn(x).flatten(1) + torch.eye(3, 100, dtype=x.dtype).to_sparse_csr())

    check(block(forward), 0)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.LeakyReLU, nn.SiLU, nn.Hardswish])
@pytest.mark.parametrize("call", [lambda m, x: m(x), lambda m, x: m[1](m[0](x))])
def test_nan_gets_stocks_slope(activation, call):
    x, model = torch.randn(4, 4, 8, 8), pair(activation).eval()
    x[1, 1, 0, 0] = torch.nan
    x.requires_grad_()
    grads = [torch.autograd.grad(call(m, x).sum(), x) for m in (fuse(copy.deepcopy(model)), model)]
    torch.testing.assert_close(*grads, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("activation", [nn.ReLU, nn.LeakyReLU, nn.SiLU, nn.Hardswish])
def test_gradient_penalty_peaks_no_higher_than_stocks(dtype, activation):
    model = nn.Sequential(*(layer for _ in range(6) for layer in pair(activation)))
    x = torch.randn(16, 4, 32, 32, dtype=dtype, requires_grad=True)

    def run():
        (grad,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        torch.autograd.grad(grad.square().sum(), model.parameters())

    stocks = live_and_peak(run, DEVICE)[1]
    fuse(model)(x)
    assert live_and_peak(run, DEVICE)[1] <= stocks + 6 * x.numel() / 8 + 4096  # Six masks.


def test_fused_model_may_be_collected_while_another_compiles():
    others = [fuse(pair()), safe_ops.convert(pair())]

    def backend(graph, _):
        others.clear()
        gc.collect()
        return graph

    model, x = pair(), torch.randn(2, 4, 3, 3)
    torch.compiler.reset()
    assert_equal(torch.compile(model, backend=backend, fullgraph=True)(x), model(x))
    fuse(pair()), safe_ops.convert(pair())  # The wrappers go with these.
    gc.collect()


def test_another_model_compiles_as_it_did():
    def looping(layers, x):
        for layer in layers:
            x = layer(x)
            torch._dynamo.graph_break()
        return x

    def graphs():
        found, x = [], torch.randn(2, 4, 3, 3)
        options = {"backend": lambda graph, _: found.append(len(graph.graph.nodes)) or graph}
        torch.compiler.reset()
        torch.compile(looping, **options)([pair(), nn.BatchNorm2d(4)], x)
        torch.compile(pair(), **options)(x)
        return found

    gc.collect()
    before, other = graphs(), fuse(pair())
    other(torch.randn(2, 4, 3, 3))
    assert graphs() == before != []
