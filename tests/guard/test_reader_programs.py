"""Model-written random programs that mix activations, unchecked readers and writes.

Stock saves every tensor that they overwrite, so it refuses each program that has a write. Under a
feature, such a program must be refused too, or give the gradient of its out-of-place twin.
"""

import contextlib
import functools
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import safe_ops

from ..harness import STOCK_ERROR
from ..readers import READERS


def generate(seed):
    draw = random.Random(seed)
    kinds = draw.choices(["output", "input", "read", "write"], [3, 1, 2, 2], k=draw.randint(2, 7))
    return [(kind, draw.choice(list(READERS)), draw.randrange(3)) for kind in ("output", *kinds)]


def run(program, layer, in_place):
    x = torch.linspace(-1, 2, 12, dtype=torch.float64).view(3, 4).requires_grad_()
    pool, unsaved, terms = [], set(), []
    for kind, reader, back in program:
        place = (-1 - back) % len(pool) if pool else None
        source = x if place is None else pool[place]
        if kind in ("output", "input"):
            unsaved |= {len(pool)} if kind == "input" else set()
            pool.append(layer(source - x.sin()) if kind == "output" else source - 0.5)
        elif kind == "read":
            terms.append(READERS[reader](source))
        else:
            if place in unsaved:  # Stock saves this op's input. Readers may have come before it.
                terms.append(F.leaky_relu(source, 0.2))
                unsaved.remove(place)
            pool[place] = source.sub_(0.75) if in_place else source - 0.75
    sum((t + 1).square().sum() for t in pool + terms).backward()
    return x.grad


def norm_and_relu():
    return nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False), nn.ReLU()).double()


def fused_by_tensor():
    norm, relu = safe_ops.fuse(norm_and_relu())
    return lambda x: relu(norm(x))


FEATURES = {
    "fuse by tensor": (fused_by_tensor, contextlib.nullcontext),
    "patch": (norm_and_relu, safe_ops.patch),
    "fuse": (lambda: safe_ops.fuse(norm_and_relu()), contextlib.nullcontext),
    "protect": (norm_and_relu, safe_ops.protect),
    "diagnose": (norm_and_relu, functools.partial(safe_ops.diagnose, keep_going=True)),
    "fuse and protect": (lambda: safe_ops.fuse(norm_and_relu()), safe_ops.protect),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_program_is_right_or_refused(extension, feature):
    (make, context), outcomes = FEATURES[feature], Counter()
    for seed in range(200):
        program = generate(seed)
        writes = any(kind == "write" for kind, *_ in program)
        wanted = run(program, norm_and_relu(), in_place=False)
        try:
            with context():
                got = run(program, make(), in_place=True)
        except RuntimeError as error:
            assert writes and STOCK_ERROR in str(error), seed
            outcomes["refused"] += 1
        else:
            torch.testing.assert_close(got, wanted, msg=f"seed {seed}")
            outcomes["cured"] += writes
    assert outcomes["refused"] > 10
    assert outcomes["cured"] > 10 or (context is contextlib.nullcontext and not extension)
