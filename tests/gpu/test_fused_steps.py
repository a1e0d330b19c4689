"""The fused norms against stock, in model-written programs."""

import copy
import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import safe_ops
from safe_ops._backend import compile_graph

from ..backend.harness import fused_count, node_names
from ..harness import DEVICE, needs_native_engine
from . import random_norms
from .steps import (
    CL,
    CUDA,
    autocast,
    backlog,
    exact,
    loss_of,
    near,
    network,
    new_stream,
    no_waiting,
    nothing,
    on,
    one_process_group,
    poison,
    randn,
    replayed,
    same,
    settle,
    step,
    tolerance_of,
    twins,
)

pytestmark = [pytest.mark.slow, needs_native_engine]


def test_frozen_norm_with_narrow_buffers_under_autocast():
    """CUDA's autocast widens rsqrt, so stock's FrozenBatchNorm2d gives float32."""
    from torchvision.ops import FrozenBatchNorm2d

    for dtype in (torch.bfloat16, torch.float16):
        ours, stock = twins(nn.Sequential(FrozenBatchNorm2d(8), nn.ReLU()).to(dtype))
        x = randn(4, 8, 9, 9, dtype=dtype)
        near(step(ours, x, cast=dtype), step(stock, x, cast=dtype), tolerance_of(dtype), dtype)


def test_backend_is_native_and_every_norm_fuses():
    """The first-use checks pass without a warning, and each norm of the test network is ours."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "safe_ops")
        assert safe_ops.active_backend(DEVICE) == ("cuda" if CUDA else "cpp")
        for layout in (torch.contiguous_format, CL):
            ours, _ = twins()
            names = node_names(ours(randn(4, 3, 12, 12).contiguous(memory_format=layout)))
            assert fused_count(names) == 5, names


def test_norms_have_stocks_types_and_strides_under_autocast():
    """CUDA's autocast widens group_norm, but neither instance_norm nor batch_norm."""
    timm = pytest.importorskip("timm.layers")
    from torchvision.ops import FrozenBatchNorm2d

    makers = [
        lambda: nn.GroupNorm(4, 16),
        lambda: nn.GroupNorm(4, 16, affine=False),
        lambda: nn.InstanceNorm2d(16),
        lambda: nn.InstanceNorm2d(16, affine=True),
        lambda: nn.BatchNorm2d(16),
        lambda: nn.BatchNorm2d(16).eval(),
        lambda: FrozenBatchNorm2d(16),
        lambda: timm.BatchNormAct2d(16),
        lambda: timm.GroupNormAct(16, 4),
    ]
    for make in makers:
        for after in ([], [nn.ReLU()], [nn.SiLU()]):
            for dtype in (torch.float16, torch.bfloat16):
                for layout in (torch.contiguous_format, CL):
                    ours, stock = twins(nn.Sequential(make(), *after))
                    x = randn(3, 16, 9, 10, dtype=dtype).contiguous(memory_format=layout)
                    got, wanted = step(ours, x, cast=dtype), step(stock, x, cast=dtype)
                    what = stock, dtype, layout
                    assert got[0].stride() == wanted[0].stride(), what
                    near(got, wanted, tolerance_of(dtype), what)


def test_group_norm_refuses_mixed_types_as_stock_does():
    """Without autocast, CUDA's group_norm takes no float32 weight for a 16-bit input."""
    x, weight, outcomes = randn(2, 8, 9, 9, dtype=torch.bfloat16), randn(8), []
    for op in (lambda *a: safe_ops.group_norm_act(*a, activation=None), F.group_norm):
        try:
            outcomes.append(op(x, 2, weight, weight).dtype)
        except RuntimeError as error:
            outcomes.append(str(error))
    assert outcomes[0] == outcomes[1], outcomes


def test_fused_norms_have_stocks_second_derivative():
    """The fallback calls CUDA's native_batch_norm and its backward, with mixed types too."""
    for norm in (
        nn.BatchNorm2d(8),
        nn.BatchNorm2d(8).eval(),
        nn.GroupNorm(2, 8),
        nn.InstanceNorm2d(8, affine=True),
    ):
        for cast in (None, torch.bfloat16):
            for layout in (torch.contiguous_format, CL):
                results, leaf = [], randn(4, 8, 9, 9, dtype=cast or torch.float32)
                for model in twins(nn.Sequential(copy.deepcopy(norm), nn.SiLU())):
                    x = leaf.clone(memory_format=layout).requires_grad_()
                    with autocast(cast):
                        loss = loss_of(model(x))
                    (grad,) = torch.autograd.grad(loss, x, create_graph=True)
                    penalty = grad.float().square().sum()
                    results.append(
                        [grad.detach(), *torch.autograd.grad(penalty, [x, model[0].weight])]
                    )
                near(*results, tolerance_of(cast), (norm, cast, layout))


def test_norm_and_its_later_activation_on_different_streams():
    """Autograd makes the norm's backward wait for that of an activation on another stream."""
    results, x = [], randn(8, 16, 32, 32)
    for norm in twins(nn.BatchNorm2d(16)):
        leaf = x.clone().requires_grad_()
        y = norm(leaf)
        side = new_stream()
        with on(side):
            backlog()
            other = F.relu(y)
        other.grad_fn.register_prehook(lambda _: backlog())
        settle()
        loss = loss_of(other) + loss_of(F.leaky_relu(y, 0.3))
        results.append(torch.autograd.grad(loss, [leaf, *norm.parameters()]))
        settle()
    near(*results, 5e-3)


def test_fused_step_on_a_busy_side_stream():
    """Every launch, also from autograd's thread, goes to the current stream."""
    (ours, stock), x = twins(), randn(8, 3, 16, 16)
    wanted = step(stock, x * 2)
    step(copy.deepcopy(ours), x)
    with on(new_stream()):
        backlog()
        got = step(ours, x * 2)
    settle()
    near(got, wanted, 5e-3)


def test_fused_step_gives_the_same_bits_each_time():
    """There are no atomics and no races, also where several blocks share a channel's sums."""
    for norm in (nn.BatchNorm2d(40), nn.GroupNorm(4, 40), nn.InstanceNorm2d(40, affine=True)):
        for layout in (torch.contiguous_format, CL):
            ours, stock = twins(nn.Sequential(copy.deepcopy(norm), nn.SiLU()))
            x = randn(16 if CUDA else 2, 40, 57, 57).contiguous(memory_format=layout)
            first = step(ours, x)
            near(first, step(stock, x), 5e-3, (norm, layout))
            for _ in range(4):
                poison(x.numel(), 4096)
                same(step(ours, x), first, (norm, layout))


def test_no_feature_waits_for_the_device():
    """After a warm-up, no feature but diagnose() synchronises."""
    x = randn(8, 3, 16, 16)
    for model in (twins()[0], safe_ops.convert(network()), network()):
        for context in (
            nothing,
            lambda: safe_ops.patch(ops="all"),
            safe_ops.recompute,
            safe_ops.protect,
        ):
            step(model, x, context, torch.bfloat16)
            with no_waiting():
                step(model, x, context, torch.bfloat16)


def test_autocast_with_a_grad_scaler_and_a_fused_optimizer():
    """Overflows reach the scaler at the same steps, and the losses stay stock's."""
    histories = []
    for model, context in zip(twins(), (safe_ops.recompute, nothing), strict=True):
        torch.manual_seed(1)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
        scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**40, backoff_factor=2.0**-16)
        x, history = randn(8, 3, 16, 16), []
        for _ in range(6):
            optimizer.zero_grad()
            with context(), autocast(torch.float16):
                loss = model(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            history.append((loss.item(), scaler.get_scale()))
        histories.append(torch.tensor(history, dtype=torch.float64))
    assert_close(*histories, rtol=3e-2, atol=0)


def test_graph_capture_of_a_fused_step():
    """A replay on new input gives stock's gradients, and updates the running statistics."""
    for cast in (None, torch.bfloat16):
        (ours, stock), x = twins(), randn(8, 3, 16, 16).contiguous(memory_format=CL)
        replay = replayed(functools.partial(step, ours, x, cast=cast))
        for _ in range(2):
            x.normal_()
            stock.load_state_dict(ours.state_dict())
            near(replay(), step(stock, x, cast=cast), 0.2 if cast else 5e-3, cast)
            assert_close(ours.state_dict(), stock.state_dict(), rtol=2e-2, atol=2e-2)


def test_checkpointed_fused_model():
    """Both kinds run the fused norms again on autograd's thread, under the forward's autocast."""
    x = randn(8, 3, 16, 16)
    for reentrant in (False, True):
        for cast in (None, torch.bfloat16):
            ours, _ = twins()
            wanted, leaf = step(ours, x, cast=cast), x.clone().requires_grad_()
            with exact():
                with autocast(cast):
                    loss = loss_of(checkpoint(ours, leaf, use_reentrant=reentrant))
                loss.backward()
            same([leaf.grad, *(p.grad for p in ours.parameters())], wanted[1:], (reentrant, cast))


def test_single_process_ddp():
    """DDP's buckets, buffer broadcasts and hooks work with fuse(), recompute() and protect()."""
    x = randn(8, 3, 16, 16)
    with one_process_group(), exact():
        for context in (nothing, safe_ops.recompute, safe_ops.protect):
            ours, _ = twins()
            wanted = step(ours, x)[2:]
            wrapped = nn.parallel.DistributedDataParallel(ours, gradient_as_bucket_view=True)
            for _ in range(3):
                wrapped.zero_grad()
                with context():
                    loss_of(wrapped(x)).backward()
            near([p.grad for p in ours.parameters()], wanted, 1e-5, context)


def test_offloading_to_pinned_memory():
    """Masks, statistics and the CPU's order tensors survive save_on_cpu(pin_memory=True)."""
    x = randn(8, 3, 16, 16)

    def offloaded():
        return torch.autograd.graph.save_on_cpu(pin_memory=CUDA)

    for model in (twins()[0], safe_ops.convert(network())):
        same(step(model, x, offloaded), step(model, x))
        wanted = step(model, x.contiguous(memory_format=CL))
        near(step(model, x.contiguous(memory_format=CL), offloaded), wanted, 5e-3)


@pytest.mark.parametrize("seed", range(200 if CUDA else 40))
def test_norm_of_a_random_shape(seed):
    with torch.device(DEVICE):
        random_norms.compare(seed, most_channels=2400 if CUDA else 80)


def test_compilers_backend_has_eagers_types_strides_and_gradients():
    for cast in (None, torch.bfloat16):
        for layout in (torch.contiguous_format, CL):
            torch.compiler.reset()
            stock = network().to(memory_format=layout)
            ours = torch.compile(copy.deepcopy(stock), backend=compile_graph)
            x = randn(8, 3, 16, 16).contiguous(memory_format=layout)
            got, wanted = step(ours, x, cast=cast), step(stock, x, cast=cast)
            assert got[0].stride() == wanted[0].stride()
            near(got, wanted, 0.2 if cast else 5e-3, (cast, layout))
            assert fused_count(node_names(ours(x))) == 5
