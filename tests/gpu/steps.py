"""Training steps on the device under test. On a CPU, streams and graphs are left out."""

import contextlib
import copy
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import safe_ops

from ..harness import DEVICE
from ..readers import KeepsInput

CUDA = DEVICE == "cuda"
CL = torch.channels_last
nothing = contextlib.nullcontext


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(*shape, device=DEVICE).to(dtype).requires_grad_(grad)


def same(got, wanted, what=""):
    assert_close(got, wanted, rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{what}: {m}")


def near(got, wanted, tolerance, what=""):
    """By the norm, since one element may fall on the other side of a kink."""
    for place, (a, b) in enumerate(zip(got, wanted, strict=True)):
        assert (a.dtype, a.shape) == (b.dtype, b.shape), (what, place, a.dtype, b.dtype)
        error = float((a.double() - b.double()).norm() / (b.double().norm() + 1e-6))
        assert error <= tolerance, (what, place, error)


def tolerance_of(dtype):
    return {torch.float16: 4e-2, torch.bfloat16: 1e-1}.get(dtype, 5e-3)


def exact():
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)


def autocast(dtype):
    return torch.autocast(DEVICE, dtype) if dtype else nothing()


def new_stream():
    """It has waited for all that the current stream has been given so far."""
    if not CUDA:
        return None
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    return stream


def on(stream):
    return torch.cuda.stream(stream) if stream is not None else nothing()


def backlog():
    if CUDA:
        torch.cuda._sleep(4 * 10**8)  # About 0.2 s.


def settle():
    if CUDA:
        torch.cuda.synchronize()


def poison(*sizes):
    """Leave NaN in the allocator's free blocks."""
    blocks = [torch.full((n,), torch.nan, device=DEVICE) for n in sizes for _ in range(6)]
    del blocks
    settle()


@contextlib.contextmanager
def no_waiting():
    if CUDA:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if CUDA:
            torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def one_process_group():
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    os.environ.setdefault("NCCL_IB_DISABLE", "1")
    store = dist.TCPStore("127.0.0.1", 0, 1, True)
    dist.init_process_group("nccl" if CUDA else "gloo", store=store, rank=0, world_size=1)
    try:
        yield
    finally:
        settle()
        dist.destroy_process_group()


class Block(nn.Module):
    """Its activations come later, as in torchvision."""

    def __init__(self, width):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in "12")
        self.norm1, self.norm2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)

    def forward(self, x):
        out = self.norm2(self.conv2(F.relu(self.norm1(self.conv1(x)), inplace=True)))
        out += x
        return F.relu(out, inplace=True)


def network():
    torch.manual_seed(0)

    def conv():
        return nn.Conv2d(16, 16, 3, padding=1, bias=False)

    layers = [nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(True)]
    layers += [Block(16), conv(), nn.GroupNorm(4, 16), nn.SiLU()]
    layers += [conv(), nn.InstanceNorm2d(16, affine=True), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Conv2d(16, 4, 1)).to(DEVICE)


def twins(stock=None):
    stock = network() if stock is None else stock.to(DEVICE)
    return safe_ops.fuse(copy.deepcopy(stock)), stock


def loss_of(out):
    weights = torch.arange(out.numel(), device=out.device).sin().view(out.shape)
    return (out.float() * weights).sum() / 64


def step(model, x, context=nothing, cast=None):
    """The output, and the gradients of the input and of the parameters."""
    x = x.detach().requires_grad_()
    with exact():
        with context(), autocast(cast):
            out = model(x)
            loss = loss_of(out)
        learned = [p for p in model.parameters() if p.requires_grad]
        return [out.detach(), *torch.autograd.grad(loss, [x, *learned])]


def joined(size=2048):
    """Under recompute(), a and b are sources of a concatenation. Stock saves neither."""
    torch.manual_seed(0)
    x, w, v = randn(size, 64), randn(64, size, grad=True), randn(64, size, grad=True)
    last = randn(2 * size, 1, grad=True)
    a, b = x @ w, x @ v
    return a, (torch.cat([a, b], 1) @ last).sum(), last


def replayed(work):
    """A function that replays work, and gives the tensors that it made."""
    if not CUDA:
        return work
    with on(new_stream()):
        work(), work()
    settle()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = work()
    return lambda: graph.replay() or results


def overwriting(t, writes=True):
    add = torch.Tensor.add_ if writes else torch.Tensor.add
    h = add(torch.relu(t * 2), 1).tanh()
    left, right = (add(h, 1) * 2).chunk(2)
    kept = add(left, 1) * 3
    squared = KeepsInput.apply(kept)
    return squared.sum() + add(kept, 1).sum() + right.sum()
