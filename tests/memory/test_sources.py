"""What recompute() rebuilds from: weights that are mapped from a file, and dropout's mask."""

import contextlib
import ctypes
import functools
import platform

import numpy as np
import pytest
import torch
from torch import nn

import safe_ops

from ..harness import (
    DEVICE,
    HEARS_EVERY_POINTER,
    ROOT,
    STOCK_ERROR,
    assert_same,
    needs_native_engine,
    python,
)

pytestmark = [
    needs_native_engine,
]


def is_dropped(slot):
    return type(slot.data).__name__ == "Dropped"


@pytest.fixture
def mapped(tmp_path):
    def load():
        layer = nn.Linear(64, 64)
        layer.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
        assert not layer.weight.untyped_storage().resizable()
        return layer

    torch.save(nn.Linear(64, 64).state_dict(), tmp_path / "weights.pt")
    return load


WRITES = {
    "none": lambda weight, array: None,
    "an op": lambda weight, array: weight.detach().mul_(2),
    "data": lambda weight, array: weight.data.zero_(),
    "a later array": lambda weight, array: weight.detach().numpy().fill(1),
    "an earlier array": lambda weight, array: array.fill(1),
}


@pytest.mark.parametrize("write", WRITES)
def test_cast_of_a_mapped_weight_is_rebuilt_as_it_was(mapped, write):
    x, grads = torch.randn(4, 64, requires_grad=True), []
    for context in (contextlib.nullcontext, safe_ops.recompute):
        layer = mapped()
        array = layer.weight.detach().numpy() if write == "an earlier array" else None
        for _ in range(2):
            with context(), torch.autocast("cpu", torch.bfloat16):
                out = layer(x)
        dropped = is_dropped(out.grad_fn._raw_saved_mat2)
        WRITES[write](layer.weight, array)
        grads.append(torch.autograd.grad(out.square().sum(), x)[0])
    assert_same(*grads)
    # Before torch 2.13, torch.load() asks for the pointer in a way that could be to write later.
    assert dropped == (array is None and HEARS_EVERY_POINTER)


def through_a_pointer(tensor):
    pointer = tensor.data_ptr()
    return lambda: ctypes.memset(pointer, 0, 4)


def through_dlpack(tensor):
    pointer = (array := np.from_dlpack(tensor.detach())).ctypes.data
    return lambda: ctypes.memset(pointer, 0, array.itemsize)


@pytest.mark.parametrize("way", [through_a_pointer, through_dlpack, "file"])
def test_weight_that_is_written_unheard_gives_stocks_gradient_or_an_error(mapped, tmp_path, way):
    layer = mapped() if way == "file" else nn.Linear(64, 64)
    zeros = {name: torch.zeros_like(value) for name, value in layer.state_dict().items()}
    save_over = functools.partial(torch.save, zeros, tmp_path / "weights.pt")
    write = save_over if way == "file" else way(layer.weight)
    x, losses = torch.randn(4, 64, requires_grad=True), []
    for context in (contextlib.nullcontext, safe_ops.recompute):
        with context(), torch.autocast("cpu", torch.bfloat16):
            losses.append(layer(x).square().sum())
    write()
    assert_stocks_or_refused(losses, x)


@pytest.mark.parametrize("way", [through_a_pointer, through_dlpack])
def test_so_do_logits_that_the_loss_holds(way):
    x, losses, writes = torch.randn(129, 8501, requires_grad=True), [], []
    for context in (contextlib.nullcontext, safe_ops.recompute):
        with context():
            writes.append(way(logits := x * 1))
            losses.append(nn.functional.cross_entropy(logits, torch.arange(129)))
        writes[-1]()
    assert_stocks_or_refused(losses, x)


def assert_stocks_or_refused(losses, x):
    wanted = torch.autograd.grad(losses[0], x)
    try:
        assert_same(torch.autograd.grad(losses[1], x), wanted)
    except RuntimeError as error:
        assert STOCK_ERROR in str(error)


def test_file_that_another_process_could_write_is_no_source(tmp_path):
    weight = nn.Parameter(torch.from_file(str(tmp_path / "shared"), True, 64))
    with safe_ops.recompute():
        assert not is_dropped(weight.half().sin().grad_fn._raw_saved_self)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(("p", "train"), [(0.1, True), (0.37, None), (1.0, True), (0.5, False)])
def test_the_gpus_dropout_op_is_rebuilt_from_its_mask(dtype, p, train):
    x, found = torch.randn(64, 67, dtype=dtype, device=DEVICE, requires_grad=True), []
    for context in (contextlib.nullcontext, safe_ops.recompute):
        torch.manual_seed(0)
        with context():
            out = torch.native_dropout(x.softmax(1), p, train)[0].sin()
        dropped = is_dropped(out.grad_fn._raw_saved_self)
        found.append((*torch.autograd.grad(out.sum(), x), torch.rand(3, device=DEVICE)))
    assert_same(*found)
    # On the CPU, the 16-bit forward rounds its scale and the backward does not.
    assert dropped or p == 1 or train is False or (DEVICE, dtype) == ("cpu", torch.bfloat16)


@pytest.mark.slow
@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or platform.machine() != "x86_64",
    reason="torch uses glibc's allocator only there",
)
def test_freed_tensor_is_reused_unless_the_allocator_is_left_as_stocks():
    code = """
        import torch, safe_ops
        from safe_ops._bench.timing import warm_the_heap
        from safe_ops._memory.allocations import live_and_peak
        old = torch.nn.functional.conv2d(torch.ones(2, 8, 32, 32), torch.ones(8, 8, 3, 3))
        safe_ops.recompute().start().stop()
        warm_the_heap()  # glibc now serves smaller blocks from its heap.
        moves, kept = 0, []
        for size in range(1 << 20, 1 << 21, 1 << 16):  # One size could fit a gap by chance.
            addresses = set()
            for _ in range(10):
                x = torch.empty(size)
                kept.append(torch.empty(1 << 17))
                assert x.data_ptr() % 64 == 0
                addresses.add(x.data_ptr())
                del x
            moves += len(addresses) - 1
        assert torch.equal(old.resize_(1 << 16)[:9], torch.full((9,), 72.0))
        assert live_and_peak(lambda: torch.ones(250)) == (1000, 1000)
        try:
            torch.empty(1 << 58)
        except RuntimeError as error:
            assert "allocate" in str(error)
            print(moves)
    """
    ours, stocks = (
        int(python(code=code, cwd=ROOT, SAFE_OPS_ALLOCATOR=v).stdout) for v in (None, "stock")
    )
    assert ours < stocks
    assert (
        "SAFE_OPS_ALLOCATOR is 'no'" in python(code=code, SAFE_OPS_ALLOCATOR="no", status=1).stderr
    )
