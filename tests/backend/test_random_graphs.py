"""Seeded random graphs, with in-place ops, views and shared norms, against eager mode."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F

from .harness import Net, assert_as_eager, backward
from .test_rewrites import NORMS, conv

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:safe_ops. the compiler")]


def quietly(m, a, b):
    with torch.no_grad():
        return F.relu(m.batch(a) + b)


NORM_STEPS = [lambda m, a, b, name=name: getattr(m, name)(a) for name in ("batch", "group")]
NORM_STEPS += [
    lambda m, a, b: m.fixed(a),
    lambda m, a, b: m.instance(a),
    lambda m, a, b: m.frozen(a),
]
JOINS = [
    lambda m, a, b: a + b,
    lambda m, a, b: b + a,
    lambda m, a, b: a.add_(b),
    lambda m, a, b: b.add_(a),
    lambda m, a, b: a + b.mean((2, 3), True),
    lambda m, a, b: a + b.mean((0, 2, 3), True),
]
ACTIVATIONS = [
    lambda m, a, b: F.relu(a),
    lambda m, a, b: a.relu_(),
    lambda m, a, b: F.leaky_relu(a, 0.2, True),
    lambda m, a, b: F.silu(a),
    lambda m, a, b: F.dropout(a, 0.3, False),
]
OTHERS = [
    lambda m, a, b: m.conv(b),
    lambda m, a, b: b.transpose(2, 3),
    lambda m, a, b: b[:],
    lambda m, a, b: b.mul_(0.5),
    lambda m, a, b: F.dropout(b, 0.3),
    lambda m, a, b: F.max_pool2d(b, 3, 1, 1),
    lambda m, a, b: b * m.batch.running_var.view(-1, 1, 1).clone(),
    quietly,
]


def generate(seed):
    """Chains that could be fused, with other steps among their links."""
    pick, steps = random.Random(seed), []
    for _ in range(3):
        for choices in ([lambda m, a, b: m.conv(a)], JOINS[4:], NORM_STEPS, JOINS, ACTIVATIONS):
            if pick.random() < (0.9 if choices is NORM_STEPS else 0.65):
                steps.append((pick.choice(choices), pick.randrange(99), True))
            if pick.random() < 0.2:
                steps.append((pick.choice(OTHERS), pick.randrange(99), False))
    return steps, pick.randrange(99), pick.random() < 0.5


def model_of(steps, extra):
    def body(m, x):
        pool, last = [x, x.sin()], x.cos()
        for step, place, is_link in steps:
            out = step(m, last, pool[place % len(pool)])
            last = out if is_link else last
            pool.append(out)
        return last * x.detach().cos() + x, pool[extra % len(pool)]

    norms = {name.replace("eval", "fixed"): make() for name, make in NORMS.items()}
    return Net(body, conv=conv(), **norms)


def stock_runs(model, is_last):
    try:
        assert_as_eager(copy.deepcopy(model), is_last=is_last, step=backward, wrap=lambda m: m)
    except RuntimeError:
        return False
    return True


@pytest.mark.parametrize("batch", range(4))
def test_random_graph_runs_as_in_eager_mode(batch):
    compared = 0
    for seed in range(30 * batch, 30 * batch + 30):
        torch.manual_seed(seed)
        steps, extra, is_last = generate(seed)
        model = model_of(steps, extra)
        if stock_runs(model, is_last):
            print(seed)
            assert_as_eager(model, is_last=is_last)
            compared += 1
    assert compared >= 8
