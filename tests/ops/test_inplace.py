import contextlib
import sys
import types

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import safe_ops
from safe_ops._autograd import slots

from ..harness import BACKENDS, STOCK_ERROR, assert_same, python, use_backend, values
from ..table import each_op, stock_of

PRODUCERS = [lambda x: x.softmax(-1), torch.sigmoid, torch.tanh]


def _inference_tensor(x):
    with torch.inference_mode():
        return x.clone()


def _view_made_under_no_grad(x):
    y = x.clone()
    with torch.no_grad():
        return y[:]


REFUSED = {
    "leaf": (lambda x: x, "leaf Variable"),
    "view_of_leaf": (lambda x: x[:2], "view of a leaf"),
    "chunk": (lambda x: x.clone().chunk(2)[0], "multiple views"),
    "no_grad_view": (_view_made_under_no_grad, "no_grad mode"),
    "expanded": (lambda x: x.clone()[:1].expand(4, 9), "single memory location"),
    "unfolded": (lambda x: x.flatten().clone().unfold(0, 9, 3), "single memory location"),
    "inference": (_inference_tensor, "inference tensor"),
}


@each_op()
def test_refuses_before_writing(backend, op):
    for make, message in REFUSED.values():
        x = make(values(4, 9, edges=False).requires_grad_())
        before = x.detach().clone()
        with pytest.raises(RuntimeError, match=message):
            op(x, *op.operands(before), inplace=True)
        assert_same(x.detach(), before)


@each_op()
@pytest.mark.parametrize("grad_mode", [True, False])
def test_another_layers_saved_input_gets_stocks_error(backend, op, grad_mode):
    x = torch.randn(4, 9, requires_grad=True) * 1
    loss, version = x.sin().sum(), x._version
    with torch.set_grad_enabled(grad_mode):
        op(x, *op.operands(x), inplace=True)
    assert x._version == version + 1
    with pytest.raises(RuntimeError, match=STOCK_ERROR):
        loss.backward()


@each_op()
@pytest.mark.parametrize("on_view", [False, True])
def test_spares_its_producer(backend, op, on_view):
    x = torch.randn(4, 9, requires_grad=True)
    grad, operands = torch.randn(4, 9), op.operands(x)
    for producer in PRODUCERS:
        y = producer(x)
        got = op(y[:] if on_view else y, *operands, inplace=True)
        wanted = stock_of(op, producer(x), *operands, inplace=True)
        assert_same(y, wanted)
        assert_same(*(torch.autograd.grad(t, x, grad) for t in (got, wanted)))


def test_spared_producer_has_a_second_derivative(backend):
    x = torch.randn(3, 9, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(
        lambda x: safe_ops.scatter_onehot(x.softmax(1), inplace=True), x, fast_mode=True
    )


def test_stale_producer_is_not_hidden(backend):
    y = torch.randn(9, requires_grad=True).tanh()
    y.detach().neg_()
    before = y.detach().clone()
    with pytest.raises(RuntimeError, match=STOCK_ERROR):
        safe_ops.relu(y, inplace=True)
    assert_same(y.detach(), before)


def test_producer_that_has_run_its_backward_needs_no_copy(backend):
    y = torch.randn(9, requires_grad=True).tanh()
    y.sum().backward()
    assert safe_ops.relu(y, inplace=True).min() == 0


@pytest.mark.parametrize("hooks", ["checkpoint", "save_on_cpu"])
def test_producer_under_foreign_hooks_is_refused_before_the_write(backend, hooks):
    seen = []

    def function(x):
        seen.append(x.softmax(0))
        return safe_ops.scatter_onehot(seen[0], inplace=True)

    x = torch.randn(9, requires_grad=True)
    with pytest.raises(RuntimeError, match="inplace=False"):
        if hooks == "checkpoint":
            checkpoint(function, x, use_reentrant=False)
        else:
            with torch.autograd.graph.save_on_cpu():
                function(x)
    assert_same(seen[0], x.softmax(0))


def test_old_torch_with_no_extension_to_look_inside_nodes(monkeypatch):
    use_backend("torch")
    monkeypatch.setattr(slots, "_HIDES_HOOKS", True)
    monkeypatch.setattr(slots, "native", types.SimpleNamespace(loaded=lambda: None))
    x, norm = torch.randn(4, 3, requires_grad=True), torch.nn.BatchNorm1d(3)

    def gradient(inplace):
        out = safe_ops.scatter_onehot(norm(x).softmax(0), inplace=inplace)
        return torch.autograd.grad(out.square().sum(), x)

    wanted = gradient(False)
    assert_same(gradient(True), wanted)
    assert_same(safe_ops.protect(gradient)(True), wanted)
    assert_same(safe_ops.diagnose(gradient)(False), wanted)
    with pytest.raises(RuntimeError, match="inplace=False"), torch.autograd.graph.save_on_cpu():
        gradient(True)


def test_add_relu_reads_an_aliased_operand_before_writing(backend):
    x = torch.randn(40, 40, requires_grad=True)
    y = x.clone()
    got, wanted = safe_ops.add_relu(y, y.t(), inplace=True), (x + x.t()).relu()
    assert_same(got, wanted)
    assert_same(*(torch.autograd.grad(t.sum(), x) for t in (got, wanted)))


def test_add_relu_onto_a_constant_records_the_other_input(backend):
    x, other = torch.randn(9), torch.randn(9, requires_grad=True)
    wanted = (x + other > 0).float()
    safe_ops.add_relu(x, other, inplace=True)
    x.sum().backward()
    assert_same(other.grad, wanted)


def test_lazily_negated_view_is_overwritten_as_in_stock(backend):
    z = torch.randn(9, dtype=torch.complex64, requires_grad=True)
    got, wanted = safe_ops.relu(z.clone().conj().imag, inplace=True), z.conj().imag.relu()
    assert_same(got, wanted, zero_signs=False)
    assert_same(*(torch.autograd.grad(t.sum(), z) for t in (got, wanted)))


class Exponential(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = x.exp()
        ctx.save_for_backward(x, out)
        return out

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[1]


OTHER_PRODUCERS = {
    "attention": lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x),
    "function": Exponential.apply,
    "several_results": lambda x: torch.linalg.qr(x).Q,
}


@pytest.mark.parametrize("name", OTHER_PRODUCERS)
@pytest.mark.parametrize("guard", [contextlib.nullcontext, safe_ops.protect, safe_ops.diagnose])
def test_spares_any_producer_that_saved_the_tensor(backend, name, guard):
    x, producer = torch.randn(1, 2, 8, 8, requires_grad=True), OTHER_PRODUCERS[name]
    wanted = torch.autograd.grad(torch.nn.functional.hardtanh(producer(x), 0.1, 0.5).sum(), x)
    with guard():
        loss = safe_ops.hardtanh(producer(x), 0.1, 0.5, inplace=True).sum()
        torch.testing.assert_close(torch.autograd.grad(loss, x), wanted)


@pytest.mark.parametrize("name", OTHER_PRODUCERS)
def test_any_producer_in_a_checkpoint_is_refused_unless_a_guard_watches(extension, name):
    def block(x):
        return safe_ops.relu(OTHER_PRODUCERS[name](x), inplace=True)

    x = torch.randn(1, 2, 8, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="inplace=False"):
        checkpoint(block, x, use_reentrant=False).sum().backward()
    wanted = torch.autograd.grad(OTHER_PRODUCERS[name](x).relu().sum(), x)
    for guard in (safe_ops.protect, safe_ops.diagnose):
        with guard():
            out = checkpoint(block, x, use_reentrant=False)
            torch.testing.assert_close(torch.autograd.grad(out.sum(), x), wanted)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.parametrize("backend_name", sorted({BACKENDS[0], "torch"} & {"cpp", "torch"}))
def test_running_out_of_memory_writes_nothing(backend_name):
    code = """
        import resource, torch, safe_ops
        leaf = torch.randn(8, 64, 1024, 2).to(memory_format=torch.channels_last).requires_grad_()
        index, wide = torch.zeros(8, 64, 1024, dtype=torch.long), leaf.detach().double()
        ops = [
            lambda x: safe_ops.relu(x, True),
            lambda x: safe_ops.hardtanh(x, inplace=True),
            lambda x: safe_ops.relu_dropout(x, inplace=True),
            lambda x: safe_ops.add_relu(x, wide, inplace=True),
            lambda x: safe_ops.scatter_onehot(x, -1, index, hard=True, inplace=True),
            lambda x: safe_ops.scatter_onehot(x, -1, index, inplace=True),
        ]
        failures = 0
        for number, op in enumerate(ops):
            op(leaf.clone())
            for room in [2**16, *range(2**19, 2**25, 2**19)]:
                x = leaf.clone()
                used = int(open("/proc/self/statm").read().split()[0]) * 4096
                resource.setrlimit(resource.RLIMIT_AS, (used + room, -1))
                try:
                    op(x)
                    break
                except RuntimeError:
                    failures += 1
                finally:
                    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
                assert torch.equal(x, leaf), (number, room)
        assert failures >= len(ops)
    """
    variables = {"MALLOC_MMAP_THRESHOLD_": 65536, "MALLOC_ARENA_MAX": 1, "OMP_NUM_THREADS": 1}
    python(code=code, SAFE_OPS_BACKEND=backend_name, **variables)
