"""Compares a compiled model with the same model in eager mode."""

import collections
import copy

import torch
from torch import nn


def compiled(model, **options):
    torch.compiler.reset()
    return torch.compile(model, backend="safe_ops", **options)


class Net(nn.Module):
    def __init__(self, body, **layers):
        super().__init__()
        self.body = body
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.body(self, x)


def node_names(*tensors):
    seen, waiting = set(), [tensor.grad_fn for tensor in tensors]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [edge for edge, _ in node.next_functions]
    return collections.Counter(node.name().rstrip("0123456789") for node in seen)


def fused_count(names):
    return sum(count for name, count in names.items() if "NormActBackward" in name)


def loss_of(outs):
    return sum((out * torch.arange(out.numel()).cos().view(out.shape)).sum() for out in outs)


def backward(outs, x):
    loss_of(outs).backward()


def penalty(outs, x):
    (slope,) = torch.autograd.grad(loss_of(out.square() for out in outs), x, create_graph=True)
    slope.square().sum().backward()


def assert_as_eager(model, shape=(4, 8, 6, 6), step=backward, is_last=False, wrap=compiled):
    """Two steps in float64. It returns the names of the compiled graph's autograd nodes."""
    layout = torch.channels_last if is_last else torch.contiguous_format
    model = model.double().to(memory_format=layout)
    model.zero_grad()
    twin, results = copy.deepcopy(model), []
    for owner, call in (model, model), (twin, wrap(twin)):
        torch.manual_seed(1)
        for _ in range(2):
            x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
            outs = call(given := (x * 1).contiguous(memory_format=layout))
            outs = outs if isinstance(outs, tuple) else (outs,)
            names = node_names(*outs)
            step(outs, x)
        grads = [
            torch.zeros_like(t) if t.grad is None else t.grad for t in (x, *owner.parameters())
        ]
        strides, state = [out.stride() for out in outs], torch.get_rng_state()
        results.append([*outs, given, strides, state, *grads, *owner.buffers()])
    torch.testing.assert_close(results[1], results[0], rtol=1e-7, atol=1e-7)
    return names
