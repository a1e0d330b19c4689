import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor import metrics
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close

import safe_ops

from ..harness import STOCK_ERROR, python
from ..readers import READERS, KeepsInput
from ..table import each_op
from .networks import images, step

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("compiler", "extension", "way"),
    [
        *(("aot_eager", "cpp", way) for way in ("modules", "patch", "patch_all", "convert")),
        ("aot_eager", "torch", "patch_all"),
        ("inductor", "cpp", "convert"),  # Each of these takes most of a minute.
    ],
    indirect=["extension", "way"],
)
def test_full_graph_with_dynamic_shapes(pair, compiler):
    def run(model):
        compiled = torch.compile(model, backend=compiler, fullgraph=True, dynamic=True)
        batches = images(2, 6), images(5, 10)
        return [step(model, compiled if model.overwrite else model, x) for x in batches]

    assert_close(*pair(run), rtol=1e-4, atol=1e-4)


def test_new_sizes_need_no_new_graph():
    def function(x):
        return safe_ops.scatter_onehot(safe_ops.masked_zero(safe_ops.relu(x), x > 1))

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for shape in [(3, 10), (7, 33), (20, 11)]:
        x = torch.randn(shape, requires_grad=True)
        assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (compiled, function)))
    assert counter.frame_count == 1


@pytest.mark.parametrize("drop", [safe_ops.dropout, safe_ops.relu_dropout])
@pytest.mark.parametrize("inplace", [False, True])
def test_dropout_survives_a_write_inside_the_region(drop, inplace):
    x = torch.ones(1000, requires_grad=True)
    out = torch.compile(
        lambda x: drop(x * 1, 0.2, inplace=inplace).add_(1), backend="aot_eager", fullgraph=True
    )(x)
    noise = out.detach() - 1
    assert noise.unique().tolist() == [0, 1.25] and 0.9 < noise.mean() < 1.1
    assert_close(torch.autograd.grad(out.sum(), x)[0], noise)


@each_op(without=["dropout"])
@pytest.mark.parametrize("inplace", [False, True])
def test_every_op_survives_a_write_inside_the_region(op, inplace):
    x = torch.randn(2, 3, 4, 9).to(memory_format=torch.channels_last).requires_grad_()
    operands = op.operands(x)
    compiled = torch.compile(
        lambda x: op(x.tanh(), *operands, inplace=inplace).add_(1),
        backend="aot_eager",
        fullgraph=True,
        dynamic=True,
    )
    wanted = op.stock(x.tanh(), *operands) + 1
    got = compiled(x)
    assert_close(got, wanted)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (got, wanted)))


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.parametrize("inside", [False, True])
def test_write_after_the_region_keeps_stocks_check(compiler, inside):
    """The compiler hides the result's readers, even if it has cured a write inside the region."""
    linear, relu = nn.Linear(4, 4), safe_ops.SafeReLU()

    def block(x):
        return relu(linear(x)).add_(x) if inside else relu(linear(x))

    compiled, x = torch.compile(block, backend=compiler, fullgraph=True), torch.randn(3, 4)
    grads = (torch.autograd.grad(f(x).square().sum(), linear.weight) for f in (compiled, block))
    assert_close(*grads)
    if inside or compiler == "aot_eager":  # Stock has no check where Inductor saves a mask.
        h = compiled(x)
        with pytest.raises(RuntimeError, match=STOCK_ERROR):
            h.add_(READERS["keyword"](h)).sum().backward()


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
@pytest.mark.parametrize("reader", [KeepsInput.apply, READERS["keyword"], READERS["hook"]])
@pytest.mark.parametrize("part", ["op", "reader", "both"])
def test_reader_in_or_beside_a_region_is_right_or_refused(compiler, reader, part):
    def block(x, add, relu=safe_ops.relu, reader=reader):
        h = relu(x * 1)
        return add(h, reader(h))

    x, compile = (
        torch.randn(3, 4, requires_grad=True),
        functools.partial(torch.compile, backend=compiler),
    )
    wanted = torch.autograd.grad(block(x, torch.add).sum(), x)
    run = {
        "op": functools.partial(block, relu=compile(safe_ops.relu)),
        "reader": functools.partial(block, reader=compile(lambda h: reader(h))),
        "both": compile(block),
    }[part]
    assert_close(torch.autograd.grad(run(x, torch.add).sum(), x), wanted)
    try:
        got = torch.autograd.grad(run(x, lambda h, other: h.add_(other)).sum(), x)
    except RuntimeError as error:
        assert STOCK_ERROR in str(error)
    else:
        assert_close(got, wanted)


def test_forward_of_a_function_that_breaks_the_graph_is_still_compiled():
    class Breaks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            x = x.sin()
            torch._dynamo.graph_break()
            return x.cos()

        backward = staticmethod(lambda ctx, grad: grad)

    safe_ops.relu(x := torch.ones(2, requires_grad=True))
    counter = CompileCounterWithBackend("eager")
    torch.compile(lambda x: Breaks.apply(x), backend=counter)(x)
    assert counter.op_count == 2


def test_inductor_runs_all_the_ops_together():
    def function(x):
        y = safe_ops.scatter_onehot(x.softmax(1), 1, inplace=True)
        y = safe_ops.masked_zero(safe_ops.add_relu(y, x), x > 1, inplace=True)
        return safe_ops.relu_max_pool2d(safe_ops.threshold(y, 0.1, 0.2), 2)

    x = torch.randn(2, 9, 4, 4).to(memory_format=torch.channels_last).requires_grad_()
    outs = torch.compile(function, fullgraph=True)(x), function(x)
    assert_close(*outs)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in outs))


@pytest.mark.parametrize("inplace", [False, True])
def test_activation_fuses_with_its_producer(inplace):
    x, norm = torch.randn(4, 8, 6, 6, requires_grad=True), nn.BatchNorm2d(8)
    passes = []
    for relu in (F.relu, safe_ops.relu):
        function = torch.compile(lambda x, relu=relu: relu(norm(x), inplace), fullgraph=True)
        metrics.reset()
        with torch.compiler.config.patch(force_disable_caches=True):
            out, (code,) = run_and_get_code(function, x)
        passes.append(metrics.generated_kernel_count)
    assert 0 < passes[1] <= passes[0] and "ops.safe_ops" not in code
    grads = (torch.autograd.grad(y.square().sum(), x) for y in (out, norm(x).relu()))
    assert_close(*grads, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_inputs_and_outputs_may_be_overwritten_inside_the_region(dtype):
    def function(x):
        outs = [safe_ops.relu(x)]
        for slope in (0.5, 0.25, 2):
            outs.append(safe_ops.leaky_relu(source := outs[-1] - 1, slope))
            source.zero_()
        return sum(out.mul_(2).sum() for out in outs)

    x = torch.randn(99, dtype=dtype, requires_grad=True)
    runs = torch.compile(function, backend="aot_eager", fullgraph=True), function
    assert_close(*(torch.autograd.grad(run(x), x) for run in runs))


def test_in_place_op_writes_to_the_regions_input():
    x = torch.randn(9, requires_grad=True)
    y = x.clone()
    assert torch.compile(safe_ops.SafeReLU(True), backend="aot_eager", fullgraph=True)(y) is y
    assert_close(y, x.relu())
    assert_close(torch.autograd.grad(y.sum(), x)[0], (x > 0).float())


def test_patching_after_a_compile_takes_effect(extension):
    x = torch.randn(9, requires_grad=True)
    relu = nn.ReLU()
    module = torch.compile(lambda t: relu(t).add_(1), backend="aot_eager", fullgraph=True)

    def overwritten(function):
        return torch.autograd.grad(function(x).sum(), x)[0]

    for _ in range(2):
        with pytest.raises(RuntimeError, match=STOCK_ERROR):
            overwritten(module)
        with safe_ops.patch():
            assert_close(overwritten(module), (x > 0).float())
            with pytest.raises(RuntimeError, match=STOCK_ERROR):
                overwritten(torch.compile(lambda t: F.relu(t).add_(1), backend="aot_eager"))
    fresh = torch.compile(lambda t: F.relu(t) * 2, backend="aot_eager")
    assert_close(torch.autograd.grad(fresh(x).sum(), x)[0], 2.0 * (x > 0))


def test_compiled_training_layers_under_the_whole_patch(extension):
    def train():
        torch.compiler.reset()
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(), nn.MaxPool2d(2), nn.Threshold(0, 1))
        torch.compile(model, backend="aot_eager", fullgraph=True)(images()).sum().backward()
        return model.state_dict(), model[0].weight.grad

    wanted = train()
    with safe_ops.patch(ops="all"):
        assert_close(train(), wanted)
    assert_close(train(), wanted)


def test_patch_stays_out_of_the_disk_cache(tmp_path):
    code = """
        import sys, torch, torch.nn.functional as F
        from torch._dynamo.utils import counters
        if sys.argv[1] == "patched":
            import safe_ops
            safe_ops.patch(ops="all")
        x = torch.randn(1, 2, 4, 4, requires_grad=True)
        function = lambda x: F.max_pool2d(F.leaky_relu(F.relu(x) - 1), 2).sum()
        grads = [torch.autograd.grad(f(x), x) for f in (torch.compile(function), function)]
        torch.testing.assert_close(*grads)
        print(counters["aot_autograd"]["autograd_cache_hit"])
    """
    variables = {"TORCHINDUCTOR_CACHE_DIR": tmp_path}
    # Scalar code is cached in the same way, and needs no trial builds for each instruction set.
    variables |= {"ATEN_CPU_CAPABILITY": "default", "TORCHINDUCTOR_VEC_ISA_OK": 1}
    hits = [python(way, code=code, **variables).stdout for way in ("patched", "stock")]
    assert hits == ["0\n", "1\n"]
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [
        path for path in files if b"safe_ops::" in (b := path.read_bytes()) or b"ops.safe_ops" in b
    ]
