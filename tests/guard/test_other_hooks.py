"""Where stock raises, a guard is right or raises, whatever else is in play."""

import contextlib
import copy
import functools
import gc
import threading

import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import safe_ops
from safe_ops import InplaceError, StaleParameterWarning, diagnose, protect

from ..harness import STOCK_ERROR, assert_same, copy_all, needs_native_engine
from .writers import CASES

each_checkpoint = pytest.mark.parametrize("reentrant", [False, True])


def gradients(loss, model):
    model.zero_grad()
    loss.backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.fixture
def model():
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))).double()


@pytest.fixture
def x():
    return torch.randn(5, 4, dtype=torch.float64)


def forward(model, x, wrap):
    """Overwrites a saved tensor before, inside and after the wrapped block."""

    def block(hidden):
        out = model[1](hidden).tanh()
        out += hidden
        return out.sigmoid()

    hidden = model[0](x).tanh().add_(1)
    branch = wrap(block, hidden * 1)
    return model[2](branch.mul_(2)).exp().sub_(1).sum()


@each_checkpoint
def test_writes_around_and_inside_a_checkpoint_are_cured(extension, model, x, reentrant):
    with copy_all():
        wanted = gradients(forward(model, x, lambda f, h: f(h)), model)
    with protect():
        loss = forward(model, x, functools.partial(checkpoint, use_reentrant=reentrant))
        torch.testing.assert_close(gradients(loss, model), wanted)


@each_checkpoint
def test_overwritten_input_of_a_checkpoint_is_cured(extension, model, x, reentrant):
    hidden = model[0](x)
    wanted = gradients((hidden + model[1:](hidden) + hidden.sin()).square().sum(), model)
    with protect():
        hidden = model[0](x)
        hidden += checkpoint(model[1:], hidden, use_reentrant=reentrant) + hidden.sin()
    torch.testing.assert_close(gradients(hidden.square().sum(), model), wanted)


@each_checkpoint
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("plain_layer", ["before", "after"])
def test_step_before_a_recomputation_is_refused(extension, model, x, reentrant, fused, plain_layer):
    gradients(model(x).sum(), model)
    with protect(parameters="allow"):
        if plain_layer == "before":
            out = checkpoint(model[1:], model[0](x.requires_grad_()), use_reentrant=reentrant)
        else:
            out = model[2](checkpoint(model[:2], x.requires_grad_(), use_reentrant=reentrant))
    torch.optim.Adam(model.parameters(), 0.1, fused=fused).step()
    with pytest.raises(InplaceError, match="recomputes a checkpoint"):
        out.sum().backward()


@each_checkpoint
def test_overwritten_tensor_that_a_checkpoint_closes_over_is_refused(
    extension, model, x, reentrant
):
    with protect():
        shift = x.requires_grad_().exp()
        out = checkpoint(lambda h: (h + shift.detach()).sin(), model(x), use_reentrant=reentrant)
        shift += 1
        with pytest.raises(InplaceError, match="recomputes a checkpoint"):
            (out + shift).sum().backward()


@each_checkpoint
def test_advised_cure_is_not_refused(extension, model, x, reentrant):
    generator, judge = model[:2], model[2]
    with protect(parameters="raise"):
        fake = checkpoint(generator, x.requires_grad_(), use_reentrant=reentrant)
        judge_loss = judge(fake.detach()).square().sum()
        judge_loss.backward(retain_graph=True)
        torch.optim.SGD(judge.parameters(), 0.1).step()
        got = gradients(judge(fake).sum(), generator)
    torch.testing.assert_close(got, gradients(model(x).sum(), generator))


@needs_native_engine
def test_checkpoint_still_frees_its_activations(x):
    seen = []

    def block(hidden):
        inner = hidden.exp()
        seen.append(StorageWeakRef(inner.untyped_storage()))
        return inner.sin()

    with protect():
        out = checkpoint(block, x.requires_grad_(), use_reentrant=False)
    assert seen[0].expired() and out.requires_grad


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("guard", [protect, diagnose, safe_ops.recompute])
def test_nested_and_selective_checkpoints_run_unharmed(extension, model, x, guard):
    contexts = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
    )
    norm = nn.BatchNorm1d(4).double()

    def inner(hidden):
        return safe_ops.relu(norm(model[1](hidden))).tanh()

    def outer(hidden):
        return checkpoint(inner, model[0](hidden), use_reentrant=False, context_fn=contexts).exp()

    wanted = gradients(model[2](inner(model[0](x)).exp()).sum(), model)
    with guard():
        loss = model[2](checkpoint(outer, x, use_reentrant=False)).sum()
        torch.testing.assert_close(gradients(loss, model), wanted)


@each_checkpoint
def test_diagnose_sees_into_a_checkpoint_but_allows_a_write_to_its_output(extension, x, reentrant):
    x.requires_grad_()
    with diagnose():
        checkpoint(torch.exp, x, use_reentrant=reentrant).add_(1).sum().backward()
        assert_same(x.grad, x.detach().exp())
        with pytest.raises(InplaceError) as caught:
            checkpoint(lambda h: h.exp().add_(1).sin(), x, use_reentrant=reentrant).sum().backward()
    assert "add_(1).sin()" in caught.value.written_at.line


@pytest.mark.parametrize("name", ["residual_add", "through_data", "input_batch", "fused_optimizer"])
@pytest.mark.parametrize("order", [1, -1], ids=["inside", "outside"])
def test_save_on_cpu_in_either_order(extension, name, order):
    def run_under(guard):
        with contextlib.ExitStack() as stack:
            for context in [guard, save_on_cpu()][::order]:
                stack.enter_context(context)
            return CASES[name].run()

    with copy_all():
        wanted = CASES[name].run()
    torch.testing.assert_close(run_under(protect(parameters="allow")), wanted)
    with pytest.raises(InplaceError):
        run_under(diagnose())


def test_innermost_guard_decides(extension):
    case = CASES["residual_add"]
    with copy_all():
        wanted = case.run()
    for outer in (protect, diagnose):
        with outer():
            torch.testing.assert_close(protect(case.run)(), wanted)
            with pytest.raises(InplaceError):
                diagnose(case.run)()


def test_tensor_saved_on_another_thread_keeps_stocks_error(extension, x):
    outs = []
    with protect():
        thread = threading.Thread(target=lambda: outs.append(x.requires_grad_().exp()))
        thread.start()
        thread.join()
        with pytest.raises(RuntimeError, match=STOCK_ERROR):
            outs[0].add_(1).sum().backward()


def test_one_decorated_function_on_many_threads(extension):
    weight, results = torch.zeros(64, requires_grad=True), []

    @protect
    def work():
        for _ in range(200):
            results.append(torch.autograd.grad(weight.sin().exp().mul_(2).sum(), weight)[0].sum())

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert torch.stack(results).tolist() == [128] * 800


@pytest.mark.parametrize("guard", [protect, diagnose])
def test_guard_steps_aside_for_torch_func_and_comes_back(extension, x, guard):
    with guard():
        assert_same(torch.func.grad(lambda t: t.sin().sum())(x), x.cos())
        torch.testing.assert_close(
            torch.func.hessian(lambda t: t.exp().sum())(x[0]), x[0].exp().diag()
        )
        with pytest.raises(RuntimeError, match=STOCK_ERROR):
            torch.func.grad(lambda t: t.exp().add_(1).sum())(x)
        with save_on_cpu(), pytest.raises(RuntimeError, match="saved tensor hooks"):
            torch.func.grad(torch.sum)(x)
        y = x.requires_grad_().exp()
    y.data.zero_()
    with pytest.raises(InplaceError) if guard is diagnose else contextlib.nullcontext():
        assert_same(torch.autograd.grad(y.sum(), x)[0], x.exp())


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@needs_native_engine
def test_compiled_forward_and_compiled_writer(extension, model, x, compiler):
    torch.compiler.reset()
    model.append(nn.Tanh())
    reference, unstepped = copy.deepcopy(model), copy.deepcopy(model)
    wanted = gradients(reference(x).sum(), reference)
    compiled = torch.compile(model, backend=compiler, fullgraph=True)
    with protect():
        out = compiled(x)
    torch.optim.SGD(_with_unit_gradients(model), 0.1).step()
    torch.compile(lambda t: t.mul_(2), backend=compiler)(out.detach())
    with pytest.warns(StaleParameterWarning):
        torch.testing.assert_close(gradients(out.sum(), model), wanted)

    compiled = torch.compile(unstepped, backend=compiler, fullgraph=True)
    with diagnose():
        torch.testing.assert_close(gradients(compiled(x).sum(), unstepped), wanted)
        out = compiled(x)
        torch.optim.SGD(unstepped.parameters(), 0.1).step()
        with pytest.raises(InplaceError) as caught:
            out.sum().backward()
    assert caught.value.kind == "parameter" and "step()" in caught.value.written_at.line


def _with_unit_gradients(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    return model.parameters()


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_guard_inside_a_compiled_function(extension, x):
    torch.compiler.reset()

    def function(x):
        with protect():
            y = x.exp()
            torch._dynamo.graph_break()
            return y.add_(1)

    out = torch.compile(function, backend="aot_eager")(x.requires_grad_())
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], x.exp())
    gc.collect()  # Dynamo has made a guard of its own.
