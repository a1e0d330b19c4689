import io
import itertools
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch import relu as imported_relu
from torch.nn.functional import leaky_relu as imported_leaky_relu

import safe_ops

from ..harness import (
    BACKENDS,
    DEVICE,
    STOCK_ERROR,
    assert_same,
    forked,
    python,
    saved_bytes,
    values,
)

SPELLINGS = {
    "nn.ReLU": nn.ReLU(),
    "nn.ReLU(inplace)": nn.ReLU(inplace=True),
    "nn.LeakyReLU": nn.LeakyReLU(0.2),
    "nn.LeakyReLU(inplace)": nn.LeakyReLU(0.2, inplace=True),
    "F.relu": F.relu,
    "F.relu_": F.relu_,
    "torch.relu": imported_relu,
    "Tensor.relu": torch.Tensor.relu,
    "Tensor.relu_": lambda x: x.relu_(),
    "F.leaky_relu": imported_leaky_relu,
    "F.leaky_relu_": F.leaky_relu_,
}


def overwritten_gradient(function, x):
    hidden = x.clone()
    out = function(hidden)
    hidden.add_(1)
    return torch.autograd.grad(out.add_(1).sum(), x)[0]


def cures():
    try:
        overwritten_gradient(torch.relu, torch.ones(3, requires_grad=True))
    except RuntimeError as error:
        assert STOCK_ERROR in str(error)
        return False
    return True


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_catches_every_spelling_made_before_it(backend, spelling):
    function, x = SPELLINGS[spelling], values(5, 9).requires_grad_()
    wanted = function(x.clone())
    with safe_ops.patch():
        assert_same(function(x.clone()), wanted)
        assert_same(overwritten_gradient(function, x), torch.autograd.grad(wanted.sum(), x)[0])
    with pytest.raises(RuntimeError, match=STOCK_ERROR):
        overwritten_gradient(function, x)


def test_is_idempotent_and_nests(backend):
    forward = nn.ReLU.forward
    safe_ops.unpatch()
    with safe_ops.patch():
        with safe_ops.patch():
            assert cures()
        assert safe_ops.is_patched() and cures()
    assert not safe_ops.is_patched() and not cures()
    safe_ops.patch()
    safe_ops.patch()
    with pytest.raises(KeyError), safe_ops.patch(ops="all"):
        raise KeyError
    assert cures()
    safe_ops.unpatch()
    assert not safe_ops.is_patched() and not cures()
    assert nn.ReLU.forward is forward


def test_patches_only_the_names_given(backend):
    x = torch.randn(800, requires_grad=True)
    functions = [F.relu, F.leaky_relu, F.relu6, F.hardtanh]
    for ops, lean in [(("relu", "leaky_relu"), [0, 1]), ("relu6", [2]), (["hardtanh"], [2, 3])]:
        with safe_ops.patch(ops=ops):
            sizes = [saved_bytes(lambda f=f: f(x))[1] for f in functions]
        assert sizes == [101 if i in lean else 3200 for i in range(4)]


def test_unknown_name_changes_nothing():
    with pytest.raises(ValueError, match="'gelu', which cannot be patched"):
        safe_ops.patch(ops=["relu", "gelu"])
    assert not safe_ops.is_patched()


def test_graph_outlives_the_patch(backend):
    x = torch.tensor([-1.0, 1.0], requires_grad=True)
    with safe_ops.patch():
        y = x.relu()
    y.add_(1).sum().backward()
    assert x.grad.tolist() == [0, 1]


def test_reaches_other_threads(extension):
    results = []
    with safe_ops.patch():
        thread = threading.Thread(target=lambda: results.append(cures()))
        thread.start()
        thread.join()
    assert results == [True]


def test_leaves_other_calls_to_stock(backend):
    x = torch.randn(3, 4, requires_grad=True)
    with safe_ops.patch(ops="all"):
        assert torch.relu(torch.tensor([-1, 2])).tolist() == [0, 2]
        assert_same(torch.relu(x.to_sparse()).to_dense(), x.relu(), zero_signs=False)
        with torch.inference_mode():
            assert_same(x.clone().relu_(), x.relu())
        with pytest.raises(RuntimeError, match="leaf Variable"):
            x.relu_()
        with pytest.raises(RuntimeError, match="single memory location"):
            x.clone()[:1].expand(3, 4).relu_()


def test_keeps_the_error_where_another_layer_saved_the_tensor(backend):
    layer = nn.Linear(4, 4)
    with safe_ops.patch():
        hidden = layer(torch.randn(2, 4)).relu()
        hidden += layer(hidden)
    with pytest.raises(RuntimeError, match=STOCK_ERROR):
        hidden.sum().backward()


def test_in_place_spelling_spares_its_producer(backend):
    x = torch.randn(9, requires_grad=True)
    (wanted,) = torch.autograd.grad(x.tanh().relu().sum(), x)
    with safe_ops.patch():
        assert_same(torch.autograd.grad(x.tanh().relu_().sum(), x)[0], wanted)


def test_pickles_are_free_of_the_package():
    model = nn.Sequential(nn.ReLU(), nn.LeakyReLU())
    with safe_ops.patch(ops="all"):
        model(torch.ones(2, requires_grad=True, device=DEVICE))
        buffer = io.BytesIO()
        torch.save(model, buffer)
        assert b"safe_ops" not in buffer.getvalue() + pickle.dumps(model[0].forward)


def test_process_exits_cleanly_while_patched_and_guarded():
    code = """
        import torch, safe_ops
        safe_ops.patch(ops="all")
        safe_ops.protect().start()
        y = torch.ones(3, requires_grad=True).relu().exp()
    """
    for backend in {BACKENDS[0], "torch"}:
        assert python(code=code, SAFE_OPS_BACKEND=backend).stderr == ""


@pytest.mark.parametrize("stops", list(itertools.permutations(range(3))), ids=str)
def test_contexts_end_in_any_order(stops):
    names, x = ["relu", "leaky_relu", "hardtanh"], torch.randn(800, requires_grad=True)
    contexts, active = [], {0, 1, 2}
    for name in names:
        contexts.append(safe_ops.patch(ops=name))
        contexts[-1].__enter__()
    for number in stops:
        contexts[number].__exit__(None, None, None)
        active.remove(number)
        sizes = [saved_bytes(lambda name=name: getattr(F, name)(x))[1] for name in names]
        assert {i for i, size in enumerate(sizes) if size < 3200} == active
    assert not safe_ops.is_patched()


@pytest.mark.slow
@pytest.mark.parametrize("backend_name", sorted({BACKENDS[0], "torch"}))
def test_switching_beside_other_threads(backend_name):
    code = """
        import threading, torch, torch.nn.functional as F, safe_ops
        done, errors = threading.Event(), []

        def work(op):
            x = torch.randn(4, 4, 8, 8, requires_grad=True) * 5
            original, wanted = x.clone(), op(x)
            while not done.is_set():
                assert torch.equal(op(x), wanted) and torch.equal(x, original)

        threading.excepthook = errors.append
        ops = F.relu, F.relu6, lambda t: F.avg_pool2d(t, 2), lambda t: F.max_pool2d(t, 2)
        threads = [threading.Thread(target=work, args=(op,)) for op in ops]
        for thread in threads:
            thread.start()
        for _ in range(3000):
            with safe_ops.patch(ops="all"):
                torch.ones(2, requires_grad=True).relu()
        done.set()
        for thread in threads:
            thread.join()
        assert not errors, errors
    """
    forked(code=code, SAFE_OPS_BACKEND=backend_name)


@pytest.mark.slow
@pytest.mark.parametrize("backend_name", sorted({BACKENDS[0], "torch"}))
def test_compiler_sees_the_same_graph_after_the_patch_has_gone(backend_name):
    code = """
        import torch, torch.nn.functional as F, safe_ops
        from torch._dynamo.backends.common import aot_autograd

        def network(x, w):
            h = F.batch_norm(F.conv2d(x, w, w[:, 0, 0, 0]), None, None, training=True).relu()
            return F.dropout(F.max_pool1d(F.max_pool2d(h, 2).flatten(2), 2), 0.5)

        def graph():
            graphs, x, w = [], torch.ones(2, 3, 8, 8), torch.ones(4, 3, 1, 1, requires_grad=True)
            torch.compiler.reset()
            keep = aot_autograd(fw_compiler=lambda module, _: graphs.append(module.code) or module)
            torch.compile(network, backend=keep, dynamic=True)(x, w)
            return graphs

        before = graph()
        with safe_ops.patch(ops="all"):
            pass
        assert graph() == before
    """
    forked(code=code, SAFE_OPS_BACKEND=backend_name)


def test_backend_may_be_checked_while_the_patch_is_on():
    """As a GPU's always is, since patch() comes before its first tensor."""
    code = """
        import faulthandler, torch, safe_ops
        from safe_ops._kernels import backends
        safe_ops.patch(ops="all")
        backends._chosen.clear()
        faulthandler.dump_traceback_later(60, exit=True)
        print(torch.ones(2, requires_grad=True).relu().grad_fn.name())
    """
    assert forked(code=code, SAFE_OPS_BACKEND=BACKENDS[0]).stdout == "SafeMaskBackward\n"
