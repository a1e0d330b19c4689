"""Random programs agree with a run that copies every saved tensor."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import safe_ops

from ..harness import STOCK_ERROR, copy_all

OPS = [
    lambda a, b: a * b,
    lambda a, b: a @ b / 4,
    lambda a, b: a.sigmoid(),
    lambda a, b: a.softmax(0),
    lambda a, b: a.relu(),
    lambda a, b: a.sin() + b,
    lambda a, b: a[:, :1].expand(4, 4) * b[2],
    lambda a, b: torch.nn.functional.layer_norm(a, (4,), b[0]),
    lambda a, b: safe_ops.leaky_relu(a, 0.2),
    lambda a, b: a.t(),
    lambda a, b: a.detach(),
    lambda a, b: a.view(16).view(4, 4) if a.is_contiguous() else a[:],
]
WRITES = [
    lambda a, b: a.add_(b.clone()),
    lambda a, b: a.mul_(b.tanh()),
    lambda a, b: a[1:3, ::2].fill_(0.5),
    lambda a, b: a[4:].zero_(),
    lambda a, b: a.t_(),
    lambda a, b: a.relu_(),
    lambda a, b: a.sigmoid_(),
    lambda a, b: safe_ops.scatter_onehot(a, inplace=True),
    lambda a, b: safe_ops.relu(a[4:], inplace=True),
    lambda a, b: torch.neg(b.detach().clone(), out=a.detach()),
    lambda a, b: torch._foreach_add_([a.detach(), b.detach()], 0.25),
]
UNSEEN_WRITES = [lambda a, b: a.data.mul_(0.5), lambda a, b: a.detach().numpy().__iadd__(1)]


def programs(writes):
    action = st.one_of(
        st.sampled_from(OPS).map(lambda f: ("op", f)),
        st.sampled_from(writes).map(lambda f: ("write", f)),
        st.just(("backward", None)),
    )
    return st.lists(
        st.tuples(action, st.integers(0, 5), st.integers(0, 5)), min_size=4, max_size=16
    )


def run(program):
    generator = torch.Generator().manual_seed(0)
    leaves = [
        torch.randn(4, 4, dtype=torch.float64, generator=generator).requires_grad_()
        for _ in range(2)
    ]
    pool, results = [*leaves, leaves[0] * leaves[1]], []

    def backward(tensors):
        loss = sum((tensor * (i + 1)).sum() for i, tensor in enumerate([leaves[0], *tensors]))
        results.append(torch.autograd.grad(loss, leaves, retain_graph=True, materialize_grads=True))

    for (action, function), i, j in program:
        a, b = pool[-1 - i % len(pool)], pool[-1 - j % len(pool)]
        if action == "op":
            pool.append(function(a, b))
        elif action == "backward":
            backward([a, b])
        else:
            base = a if a._base is None else a._base
            function(a.detach(), b.detach()) if base.is_leaf else function(a, b)
    backward(pool)
    return results, [tensor.detach() for tensor in pool]


def oracle(program):
    # Our in-place ops refuse to spare a producer under hooks that are not a guard's.
    with pytest.MonkeyPatch.context() as changes, copy_all():
        changes.setattr(safe_ops._saved.stack, "claim", lambda slot: True)
        return run(program)


@settings(max_examples=300)
@given(programs(WRITES + UNSEEN_WRITES), st.booleans())
def test_protect_is_right(extension, program, patched):
    wanted = oracle(program)
    with (
        safe_ops.patch() if patched else contextlib.nullcontext(),
        safe_ops.protect(parameters="allow"),
    ):
        torch.testing.assert_close(run(program), wanted)


@settings(max_examples=150)
@given(programs(WRITES + UNSEEN_WRITES))
def test_diagnose_is_right_or_raises(extension, program):
    wanted = oracle(program)
    try:
        with safe_ops.diagnose():
            got = run(program)
    except safe_ops.InplaceError:
        assert any(action == "write" for (action, _), *_ in program)
    else:
        torch.testing.assert_close(got, wanted)


@settings(max_examples=200)
@given(programs(WRITES))
def test_patch_is_right_or_keeps_stocks_error(extension, program):
    wanted = oracle(program)
    with safe_ops.patch():
        try:
            got = run(program)
        except RuntimeError as error:
            assert STOCK_ERROR in str(error)
        else:
            torch.testing.assert_close(got, wanted)
