"""Model-written programs, each of which overwrites a tensor that backward needs.

Each takes a network and a batch, and returns a loss. ``# writes`` marks the damage.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import safe_ops


class Case(NamedTuple):
    program: Callable
    kind: str
    seen_by_stock: bool

    def line(self, mark):
        lines, first = inspect.getsourcelines(self.program)
        return next((first + i for i, line in enumerate(lines) if mark in line), None)

    def run(self):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 4)).double()
        loss = self.program(net, torch.randn(5, 4, dtype=torch.float64))
        return torch.autograd.grad(loss, list(net.parameters()), materialize_grads=True)


CASES = {}


def case(kind, seen_by_stock=True):
    def register(program):
        CASES[program.__name__] = Case(program, kind, seen_by_stock)

    return register


@case("activation_output")
def residual_add(net, x):
    y = net(x).relu()  # saves
    y += x  # writes
    return y.square().sum()


@case("activation_output")
def activation_in_place_on_a_view(net, x):
    y = net(x)
    y[1:].relu_()  # saves
    y *= 2  # writes
    return y.sum()


@case("activation_output")
def shape_alone(net, x):
    y = net(x).relu()
    y.unsqueeze_(0).transpose_(1, 2)  # writes
    return y.sum()


@case("producer_output")
def empty_slice(net, x):
    y = net(x).tanh()
    y[:, 4:] = 0  # writes
    y[x > 99] = x[x > 99]
    y[:] = y
    return y.sum()


@case("producer_output")
def through_a_view(net, x):
    y = net(x).sigmoid()  # saves
    y.t()[1, ::2] = 3  # writes
    return y.square().sum()


@case("producer_output", seen_by_stock=False)
def through_data(net, x):
    y = net(x).softmax(1)
    y.data.mul_(3)  # writes
    return (y * x).sum()


@case("producer_output", seen_by_stock=False)
def through_numpy(net, x):
    y = net(x).exp()
    y.detach().numpy()[0] = 9
    return y.sum()


@case("producer_output")
def after_a_harmless_pointer(net, x):
    y = net(x).exp()
    y.data_ptr()
    y.neg_()  # writes
    return y.sum()


@case("shared_input")
def input_batch(net, x):
    loss = net(x).square().sum()
    x.normal_()  # writes
    return loss


@case("shared_input", seen_by_stock=False)
def numpy_view_made_before_the_save(net, x):
    array = x.numpy()
    loss = net(x).square().sum()
    array[0] += 1
    return loss


@case("shared_input")
def saved_index(net, x):
    index = torch.tensor([0, 1, 1])
    loss = net(x).index_select(0, index).square().sum()
    index.zero_()  # writes
    return loss


@case("shared_input")
def expanded_and_sliced(net, x):
    y = net(x)
    loss = y[::2, :1].expand(3, 50).sin().sum() + y.unfold(1, 2, 1).cos().sum()
    y.mul_(2)  # writes
    return loss


@case("shared_input")
def our_own_op(net, x):
    y = net(x)
    loss = y.sin().sum()
    safe_ops.scatter_onehot(y, hard=True, inplace=True)  # writes
    return loss + safe_ops.relu(y, inplace=True).sum()


@case("shared_input")
def conjugated_complex(net, x):
    y = net(x) * (1 + 2j)
    loss = (y.conj() * y.sin()).real.sum()
    y.mul_(2)  # writes
    return loss


@case("buffer")
def out_argument(net, x):
    queue = torch.randn(4, 3, dtype=x.dtype)
    loss = (net(x) @ queue).square().sum()  # saves
    torch.full((40, 3), 2.0, out=queue.resize_(0))  # writes
    return loss


@case("buffer")
def storage_swapped(net, x):
    scale = torch.randn(4, dtype=x.dtype)
    loss = (net(x) * scale).square().sum()
    scale.set_(torch.ones_like(scale)).add_(1)  # writes
    return loss


@case("buffer")
def shared_memory(net, x):
    scale = torch.randn(4, dtype=x.dtype).share_memory_()
    loss = (net(x) * scale).square().sum()
    scale.add_(1)  # writes
    return loss


@case("buffer", seen_by_stock=False)
def data_rebound(net, x):
    scale = torch.randn(4, dtype=x.dtype)
    net.scale = scale
    loss = (net(x) * scale).square().sum()
    scale.data = torch.ones_like(scale)
    return loss


@torch.library.custom_op("safe_ops_tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


@case("buffer")
def custom_operator(net, x):
    scale = torch.randn(4, dtype=x.dtype)
    loss = (net(x) * scale).square().sum()
    double_(scale)  # writes
    return loss


@case("buffer", seen_by_stock=False)
def running_statistics(net, x):
    loss = net.eval()(x).square().sum()
    with torch.no_grad():
        net.train()(x + 3)  # writes
    return loss


def _with_gradients(net):
    for parameter in net.parameters():
        parameter.grad = torch.ones_like(parameter)
    return net.parameters()


@case("parameter")
def foreach_optimizer(net, x):
    loss = net(x).square().sum()
    torch.optim.SGD(_with_gradients(net), 0.1, foreach=True).step()  # writes
    return loss


@case("parameter", seen_by_stock=False)
def fused_optimizer(net, x):
    loss = net(x).square().sum()
    torch.optim.Adam(_with_gradients(net), 0.1, fused=True).step()  # writes
    return loss


@case("parameter")
def state_dict_loaded(net, x):
    loss = net(x).square().sum()  # saves
    net.load_state_dict({k: v + 1 for k, v in net.state_dict().items()})  # writes
    return loss


@case("parameter")
def frozen_weight_averaged(net, x):
    target = nn.Linear(4, 4).double().requires_grad_(False)
    loss = F.mse_loss(target(net(x)), x)
    target.weight.lerp_(torch.eye(4, dtype=x.dtype), 0.5)  # writes
    return loss
