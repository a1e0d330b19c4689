"""The two processes of test_processes.py. They meet through a file, and talk over loopback."""

import contextlib
import copy
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import safe_ops

from ..backend.harness import fused_count, node_names
from ..harness import STOCK_ERROR
from .networks import Network, images


def ways():
    """Prepares a stock network, and gives the context to run it in."""
    yield safe_ops.convert, contextlib.nullcontext
    yield (lambda model: setattr(model, "relu", safe_ops.SafeReLU()), contextlib.nullcontext)
    for context in (safe_ops.patch, lambda: safe_ops.patch(ops="all"), safe_ops.protect):
        yield lambda model: None, context
    yield safe_ops.convert, safe_ops.diagnose
    yield safe_ops.convert, safe_ops.recompute


def train(model, wrapped, batches):
    optimizer = torch.optim.SGD(model.parameters(), 1e-2)
    for x in batches:
        optimizer.zero_grad()
        wrapped(x).square().sum().backward()
        optimizer.step()
    weight = model.conv.weight
    return weight.full_tensor() if isinstance(weight, DTensor) else weight


def check_data_parallel(mesh, batches):
    def shard(model):
        for part in (model.conv, model.frozen, model):
            fully_shard(part, mesh=mesh)
        return model

    torch.manual_seed(0)
    stock = Network()
    for wrap in (DistributedDataParallel, shard):
        model = copy.deepcopy(stock)
        wanted = train(model, wrap(model), batches)
        for prepare, context in ways():
            model = copy.deepcopy(stock)
            model.overwrite = True
            prepare(model)
            with context():
                assert_close(train(model, wrap(model), batches), wanted)


class Block(nn.Module):
    """Inside a wrapper, Dynamo starts to trace only at code that is not torch's own."""

    def __init__(self, norm):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 1), norm

    def forward(self, x):
        return nn.functional.silu(self.norm(self.conv(x)) + x)


def check_backend(mesh, batches):
    def shard(model):
        for part in (*model, model):
            fully_shard(part, mesh=mesh)
        return model

    def gradients(wrap, backend):
        model = copy.deepcopy(plain)
        wrapped = wrap(model)
        wrapped = torch.compile(wrapped, backend=backend) if backend else wrapped
        for x in batches:
            loss = wrapped(x.double()).sin().sum()
            assert fused_count(node_names(loss)) == 3 * bool(backend)
            loss.backward()
        grads = [parameter.grad for parameter in model.parameters()]
        return [g.full_tensor() if wrap is shard else g for g in grads], list(model.buffers())

    torch.manual_seed(0)
    norms = nn.BatchNorm2d(3), nn.GroupNorm(1, 3), nn.BatchNorm2d(3)
    plain = nn.Sequential(*map(Block, norms)).double()
    for wrap in (DistributedDataParallel, shard):
        assert_close(gradients(wrap, "safe_ops"), gradients(wrap, None))


def check_dtensor(mesh):
    torch.manual_seed(0)
    x = torch.randn(4, 6, requires_grad=True)
    sharded = distribute_tensor(x.detach(), mesh, [Shard(0)]).requires_grad_()
    for function in (
        safe_ops.SafeReLU(),
        safe_ops.convert(nn.Sequential(nn.ReLU(), nn.Dropout().eval())),
        lambda t: safe_ops.masked_zero(t, t > 1),
        lambda t: safe_ops.add_relu(t, t.sin()),
        torch.relu,
    ):
        for context in (
            contextlib.nullcontext,
            safe_ops.patch,
            safe_ops.protect,
            safe_ops.diagnose,
        ):
            with context():
                got, wanted = (
                    torch.autograd.grad(function(t).square().sum(), t)[0] for t in (sharded, x)
                )
            assert_close(got.full_tensor(), wanted)


class Scaled(nn.Module):
    """Saves a buffer that differs by rank, which the next broadcast overwrites."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        self.scale = x.detach().max()
        return x * self.scale


def check_buffer_broadcast(batches):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), Scaled())

    def two_forwards(**options):
        model = DistributedDataParallel(copy.deepcopy(plain), **options)
        sum(model(x).sin().sum() for x in batches).backward()
        return [parameter.grad for parameter in model.parameters()]

    wanted = two_forwards(broadcast_buffers=False)
    with safe_ops.protect(parameters="raise"):
        assert_close(two_forwards(), wanted)
    try:  # Stock raises or, where DDP hides its write from the version counter, is wrong.
        assert not all(map(torch.allclose, two_forwards(), wanted))
    except RuntimeError as error:
        assert STOCK_ERROR in str(error)


def check_recompute_from_freed_weights(mesh, batches):
    """Each block ends with a norm. The next saves its result after its weights are freed."""
    torch.manual_seed(0)
    plain = nn.Sequential(
        *(nn.Sequential(nn.Conv2d(3, 3, 1), nn.GroupNorm(1, 3)) for _ in range(3))
    )

    def gradients(context):
        model = copy.deepcopy(plain)
        for block in (*model, model):
            fully_shard(block, mesh=mesh, reshard_after_forward=True)
        with context():
            for x in batches:
                model(x).sin().sum().backward()
        return [parameter.grad.full_tensor() for parameter in model.parameters()]

    assert_close(gradients(safe_ops.recompute), gradients(contextlib.nullcontext), rtol=0, atol=0)


def check_collectives(rank):
    """These return at once, and write on a thread of gloo's."""
    for launch in (
        lambda t: dist.all_reduce(t, async_op=True),
        lambda t: dist.broadcast(t, 1, async_op=True),
        lambda t: dist.all_gather([t, t.clone()], torch.zeros_like(t), async_op=True),
    ):
        x, scale = torch.ones(2**18, requires_grad=True), torch.full((2**18,), rank + 1.0)
        with safe_ops.protect() as guard:
            loss = (x * scale).sum()
        work = launch(scale)
        assert [copies.line.filename for copies in guard.copies] == [__file__]
        assert_close(torch.autograd.grad(loss, x)[0], torch.full_like(x, rank + 1.0))
        work.wait()


def main(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(rank + 1)
    batches = [images(), images()]
    check_data_parallel(mesh, batches)
    check_backend(mesh, batches)
    check_dtensor(mesh)
    check_buffer_broadcast(batches)
    check_recompute_from_freed_weights(mesh, batches)
    check_collectives(rank)
    dist.barrier()
    dist.destroy_process_group()
    print("all checks hold", flush=True)


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[1],), nprocs=2)
