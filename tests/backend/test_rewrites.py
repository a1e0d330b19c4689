"""Each rewrite happens where it holds, and nowhere else. The programs are model-written."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import safe_ops

from ..harness import CAN_BUILD
from .harness import Net, assert_as_eager, backward, compiled, fused_count, node_names, penalty

pytestmark = pytest.mark.skipif(not CAN_BUILD, reason="the extension does not build here")
each_layout = pytest.mark.parametrize("is_last", [False, True])


class Frozen(nn.Module):
    """As detectors write it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.rand(8) + 0.5)
        self.register_buffer("bias", torch.randn(8))

    def forward(self, x):
        return x * self.weight.reshape(1, -1, 1, 1).rsqrt() + self.bias.reshape(1, -1, 1, 1)


NORMS = {
    "batch": lambda: nn.BatchNorm2d(8),
    "eval": lambda: nn.BatchNorm2d(8).eval(),
    "group": lambda: nn.GroupNorm(2, 8),
    "instance": lambda: nn.InstanceNorm2d(8, affine=True),
    "frozen": Frozen,
}
each_norm = pytest.mark.parametrize("norm", NORMS.values(), ids=list(NORMS))
SPELLINGS = [
    torch.relu,
    torch.relu_,
    lambda y: y.relu(),
    lambda y: (y.relu_(), y)[1],
    lambda y: F.relu(input=y, inplace=True),
    F.relu6,
    F.leaky_relu,
    lambda y: F.leaky_relu_(y, 0.3),
    lambda y: F.hardtanh(y, max_val=0.5),
    lambda y: F.threshold(y, 0.1, -2.0),
    lambda y: F.silu(y, True),
    F.hardswish,
    F.mish,
    F.gelu,
    lambda y: F.gelu(y, approximate="tanh"),
    safe_ops.relu,
    lambda y: safe_ops.leaky_relu(y, 0.2, True),
]


def conv(**options):
    return nn.Conv2d(8, 8, 3, padding=1, **options)


def test_every_spelling_of_an_activation_is_joined():
    def body(m, x):
        return tuple(activation(m.norm(x)) for activation in SPELLINGS)

    names = assert_as_eager(Net(body, norm=nn.BatchNorm2d(8)))
    assert set(names) == {
        "SafeBatchNormActBackward",
        "MulBackward",
        "torch::autograd::AccumulateGrad",
    }


def test_every_spelling_of_a_norm_is_fused():
    def body(m, x):
        w, b, mean, var = m.norm.weight, m.norm.bias, m.norm.running_mean, m.norm.running_var
        return (
            torch.batch_norm(x, w, b, mean, var, True, 0.3, 1e-3, False),
            F.batch_norm(x, running_var=var, running_mean=mean, bias=b),
            torch.group_norm(x, 4, w),
            F.group_norm(input=x, num_groups=1, eps=0.1),
            torch.instance_norm(x, w, b, None, None, True, 0.1, 1e-5, False),
            F.instance_norm(x),
        )

    assert fused_count(assert_as_eager(Net(body, norm=nn.BatchNorm2d(8)))) == 6


@each_norm
@each_layout
@pytest.mark.parametrize("step", [backward, penalty])
def test_bias_embedding_sum_and_activation_become_one_op(norm, is_last, step):
    is_per_sample = isinstance(norm(), nn.GroupNorm | nn.InstanceNorm2d)

    def body(m, x):
        h = m.first(x)
        each = m.embed(x.mean((2, 3)))[:, :, None, None]
        h = h + (each if is_per_sample else each[:1])
        h = m.norm(h)
        h += m.shortcut(x)
        return m.last(F.dropout(F.silu(m.again(m.middle(F.relu(h)))), 0.0))

    layers = {name: conv() for name in ("first", "shortcut", "middle", "last")}
    model = Net(body, **layers, embed=nn.Linear(8, 8), norm=norm(), again=norm())
    names = assert_as_eager(model, step=step, is_last=is_last)
    assert fused_count(names) == 2 and not {"AddBackward", "ReluBackward"} & set(names)


@each_norm
def test_folded_bias_leaves_the_convolution(norm):
    model = nn.Sequential(conv(), norm())
    out = compiled(model)(torch.randn(2, 8, 6, 6))
    edges = [node for node, _ in out.grad_fn.next_functions]
    assert edges[-1].variable is model[0].bias and not any(edges[0].next_functions[2])
    out.sum().backward()
    assert model[0].bias.grad is not None  # DDP would wait for it.


@each_layout
def test_shortcut_with_a_norm_takes_the_sum(is_last):
    def body(m, x):
        out = m.norm(m.conv(x))
        out += m.shortcut(x)
        return F.max_pool2d(out.relu_(), 2)

    shortcut = nn.Sequential(conv(), nn.BatchNorm2d(8))
    model = Net(body, conv=conv(), norm=nn.BatchNorm2d(8), shortcut=shortcut)
    names = assert_as_eager(model, is_last=is_last)
    assert not [name for name in names if name.startswith(("Add", "Relu", "MaxPool", "Native"))]


def switched(m, x):
    y = m.norm(x)
    with torch.no_grad():
        out = y.relu()
    return out * x


def viewed(m, x):
    y = m.norm(x)
    flat = y.flatten(1)
    return F.relu(y, inplace=True) * 2, flat


def input_written_before_the_sum(m, x):
    with torch.no_grad():
        h = x * 2
        y = m.norm(h)
        h.add_(1)
        y = F.relu(y + h)
    return y * x


def statistics_read_before_the_sum(m, x):
    y = m.norm(x)
    return F.relu(y + x * m.norm.running_mean.view(1, -1, 1, 1).clone())


TRAPS = {
    "tied": lambda m, x: F.relu(m.norm(m.conv(x)) + m.norm(x + 5)),
    "second_user": lambda m, x: (F.relu(y := m.norm(x)), y.mean(1)),
    "shortcut_is_written": lambda m, x: F.relu(x.add_(m.norm(x.flip(1)))),
    "scaled_sum": lambda m, x: F.relu(torch.add(m.norm(x), x, alpha=3)),
    "broadcast": lambda m, x: F.relu(m.norm(x.mean(2, True)) + x),
    "doubled": lambda m, x: F.relu((y := m.norm(x)) + y),
    "other_strides_lead": lambda m, x: F.relu(x.transpose(2, 3) + m.norm(x * 2)),
    "noise_between": lambda m, x: F.relu(m.norm(F.dropout(x)) + F.dropout(x)),
    "convolution_is_read": lambda m, x: (m.norm(y := m.conv(x)), y),
    "addend_for_each_sample": lambda m, x: m.norm(m.conv(x) + x.mean((2, 3), True)),
    "counter_is_read": lambda m, x: m.other(m.norm(x)) * m.norm.num_batches_tracked.double(),
    "one_pixel": lambda m, x: F.relu(m.norm(m.conv(x[:, :, :1, :1]))),
    "unbatched": lambda m, x: F.instance_norm(m.conv(x[0])),
    "switched": switched,
    "viewed": viewed,
    "input_written": input_written_before_the_sum,
    "statistics_read": statistics_read_before_the_sum,
}


@pytest.mark.parametrize("name", TRAPS)
@each_layout
def test_what_cannot_be_proved_is_left_alone(name, is_last):
    layers = {"conv": conv(), "norm": nn.BatchNorm2d(8), "other": nn.BatchNorm2d(8)}
    assert_as_eager(Net(TRAPS[name], **layers), is_last=is_last)


def test_instance_norm_stays_channels_last_between_convolutions():
    model = nn.Sequential(conv(), nn.InstanceNorm2d(8), nn.LeakyReLU(), conv())
    assert_as_eager(model, is_last=True)
    x = torch.randn(2, 8, 6, 6).double().contiguous(memory_format=torch.channels_last)
    saved = compiled(model)(x).grad_fn._saved_input
    assert saved.is_contiguous(memory_format=torch.channels_last)


def test_input_of_which_stock_saves_a_copy_may_be_overwritten_after_the_graph():
    def step(outs, x):
        outs[1].mul_(2)
        backward(outs, x)

    def body(m, x):
        return m.last(F.instance_norm(h := m.first(x))), h

    assert_as_eager(Net(body, first=conv(), last=conv()), step=step, is_last=True)


def test_counters_advance_in_one_call():
    model = compiled(nn.Sequential(*(nn.BatchNorm2d(8) for _ in range(3))))
    model(x := torch.randn(2, 8, 4, 4))
    with torch.profiler.profile() as profiler:
        names = node_names(model(x))
    assert [event.name for event in profiler.events()].count("aten::_foreach_add_") == 1
    assert fused_count(names) == 3
    assert [int(b) for b in model.buffers() if b.dtype == torch.int64] == [2] * 3
