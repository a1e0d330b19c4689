"""Random programs, each of which must have stock's gradients and no higher a peak.

``python -m tests.memory.peak_programs 1000`` runs that many.
"""

import contextlib
import random
import sys

import torch
import torch.nn.functional as F

import safe_ops
from safe_ops._memory.allocations import live_and_peak

ROWS, WIDTH = 2048, 256
SLACK = ROWS * WIDTH * 4 // 8  # An eighth of a tensor, for pieces and for what each row keeps.

STEPS = {
    "linear": lambda x, _, w: x @ w,
    "gelu": lambda x, _, w: F.gelu(x),
    "relu": lambda x, _, w: x.relu(),
    "tanh": lambda x, _, w: x.tanh(),
    "scale": lambda x, _, w: x * 0.5 + 1,
    "bias": lambda x, _, w: x + w[0],
    "add": lambda x, y, _: x + y,
    "gate": lambda x, y, _: F.silu(x) * y,
    "layer_norm": lambda x, _, w: F.layer_norm(x, (WIDTH,), w[0]),
    "dropout": lambda x, _, w: F.dropout(x, 0.1),
    "cast": lambda x, _, w: (x.bfloat16() * 2).float(),
    "softmax": lambda x, _, w: x.softmax(-1),
    "cat": lambda x, y, w: torch.cat([x, y], 1) @ torch.cat([w, w]),
    "logged": lambda x, y, _: (y.detach().numpy().mean(), x)[1],
}
LOSSES = {
    "sum": lambda x, _, t: x.sum(),
    "square": lambda x, _, t: x.square().mean(),
    "cross_entropy": lambda x, _, t: F.cross_entropy(x, t),
    "weighted": lambda x, _, t: F.cross_entropy(x, t, torch.ones(WIDTH), label_smoothing=0.1),
    "two classes": lambda x, _, t: F.cross_entropy(x.view(-1, 2), t.repeat(WIDTH // 2) % 2),
    "halves": lambda x, _, t: sum(map(F.cross_entropy, x.chunk(2), t.chunk(2))),
    "gather": lambda x, _, t: x.log_softmax(-1).gather(1, t[:, None]).mean(),
    "logsumexp": lambda x, _, t: (x.gather(1, t[:, None]) - x.logsumexp(1, True)).mean(),
    "kl_div": lambda x, y, _: F.kl_div(x, y.log_softmax(1), reduction="sum", log_target=True),
}


def draw(seed):
    """Each step takes the last result and an earlier one, which stays alive until then."""
    choose = random.Random(seed)
    names = choose.choices(list(STEPS), [5] + [1] * (len(STEPS) - 1), k=choose.randint(2, 9))
    names = ["linear", *names, choose.choice(list(LOSSES))]
    return [(name, choose.randint(max(at - 2, 0), at)) for at, name in enumerate(names)]


def run(program, context):
    """The peak, and the gradient."""
    torch.manual_seed(0)
    x, weight = torch.randn(ROWS, WIDTH), torch.nn.Parameter(torch.randn(WIDTH, WIDTH) / 16)
    target = torch.randint(WIDTH, (ROWS,))

    def forward():
        values = {0: x}
        for at, (name, other) in enumerate(program):
            step, extra = (STEPS[name], weight) if name in STEPS else (LOSSES[name], target)
            values[at + 1] = step(values[at], values[other], extra)
            needed = {at + 1, *(later for _, later in program[at + 1 :])}
            values = {key: value for key, value in values.items() if key in needed}
        return values[len(program)]

    def work():
        with context():
            loss = forward()
        loss.backward()

    return live_and_peak(work)[1], weight.grad


def excess(seed):
    """By how many bytes the peak is above stock's and the slack."""
    program = draw(seed)
    (stock, wanted), (ours, got) = (
        run(program, c) for c in (contextlib.nullcontext, safe_ops.recompute)
    )
    assert torch.equal(got, wanted), program
    return max(ours - stock - SLACK, 0)


if __name__ == "__main__":
    raised = {seed: excess(seed) for seed in range(int(sys.argv[1]))}
    for seed in filter(raised.get, raised):
        print(seed, f"{raised[seed] / SLACK / 8:.2f} tensors more:", draw(seed))
    sys.exit(any(raised.values()))
