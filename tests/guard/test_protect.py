import contextlib
import gc
import linecache
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import safe_ops
from safe_ops import InplaceError, StaleParameterWarning, protect

from ..harness import (
    HEARS_EVERY_POINTER,
    SHOWS_INNER_NODE,
    STOCK_ERROR,
    assert_same,
    copy_all,
    needs_native_engine,
)
from . import writers
from .writers import CASES


@pytest.mark.parametrize("name", CASES)
def test_stock_raises_or_is_wrong(name):
    if CASES[name].seen_by_stock:
        with pytest.raises(RuntimeError, match=STOCK_ERROR):
            CASES[name].run()
    else:
        with copy_all():
            wanted = CASES[name].run()
        assert not all(map(torch.allclose, CASES[name].run(), wanted))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("patched", [False, True])
def test_covers_every_writer(extension, name, patched):
    case = CASES[name]
    with copy_all():
        wanted = case.run()
    if patched:
        safe_ops.patch(ops="all")
    with warnings.catch_warnings(record=True) as caught, protect():
        warnings.simplefilter("always")
        torch.testing.assert_close(case.run(), wanted)
    stale = [w for w in caught if w.category is StaleParameterWarning]
    assert len(stale) == (case.kind == "parameter")
    if stale and extension:
        assert (stale[0].filename, stale[0].lineno) == (writers.__file__, case.line("# writes"))


def test_write_and_backward_may_follow_the_block_on_other_threads(extension):
    x = torch.zeros(3, requires_grad=True)
    with protect():
        y = x.exp()
    for step in (lambda: y.detach().add_(1), y.sum().backward):
        thread = threading.Thread(target=step)
        thread.start()
        thread.join()
    assert x.grad.tolist() == [1, 1, 1]


def test_writer_keeps_its_address_and_its_views(extension):
    with protect():
        y = torch.zeros(3, requires_grad=True).exp()
        address, array, exported = (y.data_ptr(), y.detach().numpy(), torch.from_dlpack(y.detach()))
        y.add_(1)
    assert y.data_ptr() == address
    assert array.tolist() == exported.tolist() == [2, 2, 2]


def test_double_backward_and_retained_graph(extension):
    x = torch.randn(5, dtype=torch.float64, requires_grad=True)
    with protect():
        assert torch.autograd.gradgradcheck(lambda x: x.tanh().mul_(3).sin(), x)


def test_backward_that_overwrites_its_saved_tensor_can_run_again(extension):
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.clone())
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return ctx.saved_tensors[0].mul_(2) * grad

    x = torch.ones(1, requires_grad=True)
    with protect():
        y = Doubling.apply(x)
    assert [torch.autograd.grad(y, x, retain_graph=True)[0].item() for _ in range(3)] == [2] * 3


def test_unseen_write_with_a_version_bump_is_right_or_refused(extension):
    for then_a_seen_write in (False, True):
        x, scale = torch.ones(3, requires_grad=True), torch.ones(3)
        protect().start().stop()
        raw = torch.from_dlpack(scale)
        with protect():
            loss = (x * scale).sum()
        raw.add_(1)
        torch.autograd.graph.increment_version(scale)
        if then_a_seen_write:
            scale.add_(1)
        if extension and HEARS_EVERY_POINTER:  # Otherwise the export itself is heard.
            with pytest.raises(InplaceError, match="pointer taken before"):
                loss.backward()
        else:
            assert torch.autograd.grad(loss, x)[0].tolist() == [1, 1, 1]


def test_storage_that_is_freed_and_refilled_is_not_copied_empty(extension):
    x, weight = torch.ones(1000, requires_grad=True), torch.full((1000,), 3.0)
    with protect():
        loss = (x * weight).sum()
    weight.untyped_storage().resize_(0)
    torch.zeros(1000)
    weight.untyped_storage().resize_(4000)
    weight.data.fill_(3)
    assert_same(torch.autograd.grad(loss, x)[0], weight)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("guard", [protect, safe_ops.diagnose])
def test_op_that_fills_a_tensor_after_saving_it(extension, guard, inplace, request):
    # This fills new memory with NaN. It might otherwise hold the last test's very same noise.
    torch.use_deterministic_algorithms(True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    x = -torch.ones(50, requires_grad=True)
    # Where CopySlices hides its op and there is no watcher, the noise cannot be told.
    is_hidden = inplace and not (extension or SHOWS_INNER_NODE)
    with guard(), pytest.raises(InplaceError) if is_hidden else contextlib.nullcontext():
        y = nn.RReLU(inplace=inplace)(x.clone()[:])
        assert_same(torch.autograd.grad(y.sum(), x)[0], -y.detach())


@needs_native_engine
def test_copies_only_what_is_overwritten_while_needed():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2))
    optimizer = torch.optim.Adam(model.parameters())
    with protect() as guard:
        for _ in range(3):
            model(torch.randn(4, 3, 16, 16)).square().mean().backward()
            optimizer.step()
        assert guard.copies == []
        for _ in range(3):
            y = torch.ones(100, requires_grad=True).exp()
            kept = y.sin(), y.view(10, 10).t().cos()
            y += 1
            y += 1
    (copies,) = guard.copies
    assert (copies.line.line, copies.count, copies.bytes) == ("y += 1", 3, 1200)
    assert len(kept) == 2


def test_copies_a_slice_not_its_storage():
    table = torch.randn(1000, 100)
    with protect() as guard:
        loss = (torch.ones(1000, requires_grad=True) * table[:, 3]).sum()
        table.zero_()
    assert [copies.bytes for copies in guard.copies] == [4000] and loss.requires_grad


@pytest.mark.parametrize("backward", [False, True])
def test_nothing_leaks(extension, no_collector, backward):
    x, storages = torch.ones(4, requires_grad=True), []
    steps = 10_000 if extension else 1000
    with protect() as guard:
        for step in range(steps):
            y = x.exp()
            y += 1
            if backward:
                y.sum().backward()
            if step == 300:  # The plain engine's ring of recent records is full.
                storages.append(StorageWeakRef(y.untyped_storage()))
                objects = len(gc.get_objects())
        assert len(gc.get_objects()) - objects < 100
    assert storages[0].expired()
    assert sum(copies.count for copies in guard.copies) == steps


@pytest.mark.parametrize("is_read", [False, True])
def test_nothing_is_remembered_of_freed_tensors(extension, no_collector, is_read):
    x = torch.ones(4, requires_grad=True)

    def step():
        y, scale = x.exp(), safe_ops.relu(x)
        y += 1
        if is_read:
            y.register_hook(lambda grad: grad * scale)
        y.sum().backward()
        return y, scale

    with protect():
        for _ in range(300):  # This fills the plain engine's ring of recent records.
            step()
        objects = len(gc.get_objects())
        kept = [step() for _ in range(500)]
        del kept
        assert len(gc.get_objects()) - objects < 100


def test_finished_guard_is_collected(extension):
    with protect() as guard, torch.autograd.graph.save_on_cpu():
        torch.ones(2, requires_grad=True).exp().add_(1).sum().backward()
    policy = weakref.ref(guard._policy)
    del guard
    gc.collect()
    assert policy() is None


def test_storage_is_unwatched_once_its_graph_is_gone():
    weight = torch.ones(3, requires_grad=True)
    with protect():
        loss = weight.sin().sum()
    del loss
    assert_same(torch._lazy_clone(weight.detach()), torch.ones(3))
    with protect():  # Now it is copy-on-write, and so copied at once.
        loss = weight.sin().sum()
    assert_same(torch.autograd.grad(loss, weight)[0], torch.ones(3).cos())


def stale_loop(guard, layer=None):
    layer = layer or nn.Linear(2, 2)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    with guard:
        for _ in range(3):
            out = layer(torch.ones(2, 1, 2, requires_grad=True))
            loss = (out[0] if isinstance(out, tuple) else out).sum()
            loss.backward(retain_graph=True)
            optimizer.step()
            loss.backward()


@pytest.mark.parametrize("layer", [nn.Linear, nn.LSTM])
def test_stale_parameter_warns_once_per_line_with_sound_advice(extension, layer):
    with pytest.warns(StaleParameterWarning) as caught:
        stale_loop(protect(), layer(2, 2))
    (warning,) = caught
    assert "backward(inputs=...)" in str(warning.message) and "detach()" in str(warning.message)
    if extension:
        assert linecache.getline(__file__, warning.lineno).strip() == "optimizer.step()"


@pytest.mark.filterwarnings("error")
def test_stale_parameter_can_be_allowed_or_refused(extension):
    stale_loop(protect(parameters="allow"))
    with pytest.raises(InplaceError, match=r"backward\(inputs=") as error:
        stale_loop(protect(parameters="raise"))
    assert error.value.kind == "parameter"
    with pytest.raises(ValueError, match="'ignore'"):
        protect(parameters="ignore")


def test_reading_a_weight_through_a_writable_pointer_is_no_fault(extension):
    lstm = nn.LSTM(2, 2)
    with protect(parameters="raise"):
        loss = lstm(torch.ones(3, 1, 2))[0].sum()
        lstm.weight_ih_l0.data_ptr()
        loss.backward()
    assert lstm.weight_ih_l0.grad.any()


def overwrite():
    """Docstring."""
    x = torch.zeros(1, requires_grad=True)
    return torch.autograd.grad(x.exp().add_(1), x)[0].item()


def test_decorator_and_start_stop(extension):
    assert protect(overwrite)() == protect()(overwrite)() == 1
    assert protect(overwrite).__doc__ == "Docstring."
    guard = protect().start()
    assert overwrite() == 1
    guard.stop()
    with pytest.raises(RuntimeError, match=STOCK_ERROR):
        overwrite()


def test_misuse_is_named():
    with pytest.raises(RuntimeError, match="needs a start"):
        protect().stop()
    with pytest.raises(TypeError, match="plain function"):
        protect(lambda: (yield))
    with pytest.raises(TypeError, match="plain function"):
        protect("allow")
