"""recompute() and convert() against stock, in model-written programs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import safe_ops

from ..harness import DEVICE, needs_native_engine
from .steps import (
    CL,
    CUDA,
    autocast,
    backlog,
    joined,
    loss_of,
    near,
    network,
    new_stream,
    nothing,
    on,
    poison,
    randn,
    same,
    settle,
    step,
)

pytestmark = [pytest.mark.slow, needs_native_engine]


def test_recompute_source_written_by_foreach_after_the_block():
    """CUDA's foreach kernels take their pointers in a way of their own."""
    results = []
    for context in (safe_ops.recompute, nothing):
        with context():
            a, loss, last = joined(256)
        with torch.no_grad():
            torch._foreach_mul_([a], 3.0)
        results.append(torch.autograd.grad(loss, last))
    same(*results)


def test_recompute_source_written_on_a_side_stream():
    """The copy that a write causes must run on the writer's stream."""
    results = []
    for context in (nothing, safe_ops.recompute, safe_ops.recompute):
        with context():
            a, loss, last = joined()
        side = new_stream()
        with on(side):  # Each stream has its own free blocks.
            poison(a.numel())
        backlog()  # Later work on the default stream, which the side stream need not wait for.
        with on(side), torch.no_grad():
            a.add_(1)
        settle()
        results.append((a.detach(), *torch.autograd.grad(loss, last)))
    same(results[2], results[0])


def test_record_stream_on_a_recompute_source_is_honoured():
    """record_stream() would ignore a storage that had another deleter."""
    torch.manual_seed(0)
    x, w = randn(2048, 64), randn(64, 2048, grad=True)
    for context in (nothing, safe_ops.recompute):
        settle()
        if CUDA:
            torch.cuda.empty_cache()
        wanted, seen = (x @ w).detach(), torch.zeros(2048, 2048, device=DEVICE)
        with context():
            h = x @ w
            loss = F.gelu(h).square().sum()
        poison(h.numel())
        side = new_stream()
        with on(side), torch.no_grad():
            backlog()
            seen.copy_(h)
        if CUDA:
            h.record_stream(side)
        del h, loss
        junk = [torch.full_like(seen, torch.nan) for _ in range(10)]
        settle()
        del junk
        same(seen, wanted, context.__name__)


def test_softmax_backward_leaves_a_gradient_that_another_stream_reads():
    """A side stream may have yet to read the gradient that reaches a softmax."""
    results = []
    for context in (nothing, nothing, *[safe_ops.recompute] * 5):
        torch.manual_seed(0)
        a, b, weights = randn(256, 512, grad=True), randn(256, 512, grad=True), randn(256, 512)
        with context():
            first = a.log_softmax(1)
            side = new_stream()
            with on(side):
                second = b * 2
            second.grad_fn.register_prehook(lambda _: backlog())
            settle()
            loss = ((first + second) * weights).sum()
        results.append(torch.autograd.grad(loss, [a, b]))
        settle()
    same(results[-1], results[0])


def test_cross_entropy_of_narrow_logits_under_autocast_gains():
    """CUDA's autocast widens other parts of cross_entropy than the CPU's does."""
    results, peaks = [], []
    for context in (nothing, nothing, safe_ops.recompute):  # The first makes cuBLAS's workspaces.
        torch.manual_seed(0)
        rows, classes = (2048, 16384) if CUDA else (256, 4096)
        x, w = randn(rows, 32), randn(classes, 32, grad=True)
        target = torch.randint(classes, (rows,), device=DEVICE)
        if CUDA:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
        with context(), autocast(torch.bfloat16):
            loss = F.cross_entropy(F.linear(x, w), target)
        results.append((loss.detach(), *torch.autograd.grad(loss, w)))
        peaks.append(torch.cuda.max_memory_allocated() - before if CUDA else 0)
    same(*results[1:])
    assert peaks[2] <= 0.9 * peaks[1], peaks


def test_cross_entropy_whose_backward_alone_is_under_autocast():
    """CUDA's autocast widens the log_softmax that ChunkedLogSoftmax.backward runs again."""
    results = []
    for context in (nothing, safe_ops.recompute):
        torch.manual_seed(0)
        rows, classes = (2048, 16384) if CUDA else (256, 4096)
        leaf = randn(rows, classes, dtype=torch.bfloat16, grad=True)
        target = torch.randint(classes, (rows,), device=DEVICE)
        with autocast(torch.bfloat16):
            with context(), torch.autocast(DEVICE, enabled=False):
                loss = F.cross_entropy(leaf * 2, target)
            results.append((loss.detach(), *torch.autograd.grad(loss, leaf)))
    same(*results)


def test_recompute_around_a_graphed_callable():
    """Its output is static memory, which the next replay overwrites unheard."""
    results = []
    for context in (safe_ops.recompute, nothing):
        torch.manual_seed(0)
        first, last = nn.Linear(256, 256).to(DEVICE), nn.Linear(256, 256).to(DEVICE)
        if CUDA:
            first = torch.cuda.make_graphed_callables(first, (randn(512, 256),))
        for _ in range(3):
            x = randn(512, 256)
            with context():
                loss = loss_of(last(F.gelu(first(x))))
            grads = torch.autograd.grad(loss, [*first.parameters(), *last.parameters()])
        results.append([grad.clone() for grad in grads])
    same(*results)


def test_recompute_with_copies_between_host_and_device():
    """A _to_copy across devices counts as cheap, and may be asynchronous or pinned."""
    results = []
    for context in (safe_ops.recompute, nothing):
        torch.manual_seed(0)
        w, raw = randn(512, 512, grad=True), torch.randint(256, (512, 512), dtype=torch.uint8)
        with context():
            staged = (raw + 1).pin_memory() if CUDA else raw + 1
            x = staged.to(DEVICE, non_blocking=True).float() / 255
            y = (raw + 2).to(DEVICE, torch.float32)
            h = (x @ w + y @ w).tanh()
            logged = h.detach().to("cpu", non_blocking=True)
            loss = h.cpu().sin().square().sum()
        settle()
        staged.zero_()
        results.append((logged, *torch.autograd.grad(loss, w)))
    same(*results)


def test_recompute_replays_cuda_norms_bit_for_bit():
    """A replay has no running statistics, which must change no bit."""
    norms = [nn.BatchNorm2d(32), nn.BatchNorm2d(32, affine=False), nn.BatchNorm2d(32).eval()]
    norms += [
        nn.GroupNorm(4, 32),
        nn.InstanceNorm2d(32, affine=True),
        nn.LayerNorm(24),
        nn.RMSNorm(24),
    ]
    for norm in norms:
        for cast in (None, torch.float16, torch.bfloat16):
            for layout in (torch.contiguous_format, CL):
                layers = nn.Conv2d(8, 32, 1), copy.deepcopy(norm), nn.GELU(), nn.Conv2d(32, 8, 1)
                stock = nn.Sequential(*layers).to(DEVICE, memory_format=layout)
                ours, x = (
                    copy.deepcopy(stock),
                    randn(16 if CUDA else 2, 8, 24, 24).contiguous(memory_format=layout),
                )
                what = norm, cast, layout
                same(step(ours, x, safe_ops.recompute, cast), step(stock, x, nothing, cast), what)
                same(ours.state_dict(), stock.state_dict(), what)


def test_recompute_drops_what_follows_cudnns_batch_norm():
    """cudnn_batch_norm has a fourth result, its reserve space, and must still count as cheap."""
    layers = [nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32), nn.ReLU(True)]
    model = nn.Sequential(*(copy.deepcopy(layer) for layer in layers * 4)).to(DEVICE)
    for cast, layout in ((None, torch.contiguous_format), (torch.float16, CL)):
        x, kept = randn(16 if CUDA else 2, 32, 32, 32).contiguous(memory_format=layout), []
        for context in (nothing, nothing, safe_ops.recompute):
            before = torch.cuda.memory_allocated() if CUDA else 0
            with context(), autocast(cast):
                loss = model(x).sum()
            kept.append(torch.cuda.memory_allocated() - before if CUDA else 0)
            loss.backward(retain_graph=True)
            loss.backward()
        assert kept[2] <= 0.75 * kept[1], (cast, kept)


def test_frozen_layers_read_nothing_of_their_stand_in():
    """convert() hands CUDA's backward kernels unwritten memory, which here is full of NaN."""
    for cast in (None, torch.float16, torch.bfloat16):
        for layout in (torch.contiguous_format, CL):
            torch.manual_seed(0)
            stock = (
                nn.Sequential(
                    nn.Conv2d(8, 16, 3),
                    nn.BatchNorm2d(16),
                    nn.ReLU(),
                    nn.Conv2d(16, 16, 3, groups=16),
                    nn.BatchNorm2d(16),
                    nn.AvgPool2d(2),
                    nn.ConvTranspose2d(16, 8, 2, 2),
                    nn.MaxPool2d(2),
                    nn.AdaptiveAvgPool2d(5),
                )
                .to(DEVICE, memory_format=layout)
                .eval()
                .requires_grad_(False)
            )
            stock[4].bias.requires_grad_()
            ours = safe_ops.convert(copy.deepcopy(stock))
            x = randn(4, 8, 24, 24).contiguous(memory_format=layout)
            wanted = step(stock, x, cast=cast)
            torch.use_deterministic_algorithms(True, warn_only=True)  # empty() then fills with NaN.
            try:
                got = step(ours, x, cast=cast)
            finally:
                torch.use_deterministic_algorithms(False)
            near(got, wanted, 1e-2 if cast else 1e-5, (cast, layout))


def test_memory_report_measures_the_device():
    """It sees the caching allocator's peaks, and leaves the model and the random state alone."""
    model, x = network(), randn(8, 3, 32, 32)
    state = torch.cuda.get_rng_state if CUDA else torch.get_rng_state
    before = copy.deepcopy(model.state_dict()), state()
    report = safe_ops.memory_report(model, x)
    same((model.state_dict(), state()), before)
    assert all(peak and peak > x.nbytes for peak in report.peak.values()), report.peak
    assert report.kept["recompute()"] < report.kept["stock"], report.kept
