"""Model-written ways to read a tensor in backward, with no check of autograd's on it.

Each gives a function of ``h`` whose backward needs the values of ``h``.
"""

import types

import numpy as np
import torch
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint


class Square(torch.autograd.Function):
    """keep(x) is what its ctx holds, and read() of that gives x back."""

    @staticmethod
    def forward(ctx, x, way):
        ctx.way, ctx.kept = way, KEPT[way][0](x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * KEPT[ctx.way][1](ctx.kept), None


class Box:
    def __init__(self, x):
        self.x = x


KEPT = {
    "attribute": (lambda x: x, lambda kept: kept),
    "data": (lambda x: x.data, lambda kept: kept),
    "nest": (lambda x: {"x": [types.SimpleNamespace(x=x)]}, lambda kept: kept["x"][0].x),
    "closure": (lambda x: lambda: x, lambda kept: kept()),
    "object": (Box, lambda kept: kept.x),
    "array": (lambda x: x.detach().numpy(), lambda kept: torch.from_numpy(kept * 1)),
    "dlpack": (lambda x: np.from_dlpack(x.detach()), lambda kept: torch.from_numpy(kept * 1)),
}


def offloaded(h):
    with save_on_cpu():
        return h.sin()


def hooked(h):
    out = h + 0
    out.register_hook(lambda grad: grad * h.detach())
    return out


def hooked_and_popped(h):
    out, stack = h + 0, [h.detach()]
    out.register_hook(lambda grad: grad * stack.pop())
    return out


def behind_a_module_hook(h):
    layer = torch.nn.Softsign()
    layer.register_full_backward_hook(lambda _, grads, __: (grads[0] * h.detach(),))
    return layer(h + 0)


def closed_over_by_the_class(h):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + 0

        @staticmethod
        def backward(ctx, grad):
            return grad * h.detach()

    return Scale.apply(h)


def detached(h):
    factor = h.sum()
    with save_on_cpu():
        return factor * h.detach()


def as_complex(h):
    return torch.view_as_real(offloaded(torch.view_as_complex(h.view(-1, 2)))).view_as(h)


def reentrant(h):
    return checkpoint(lambda t: t * h.detach(), h + 0, use_reentrant=True)


def behind_a_node_hook(h):
    out = h + 0
    out.grad_fn.register_prehook(lambda grads: (grads[0] * h.detach(),))
    return out


class KeptOutside(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        KeptOutside.x = x.detach()
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * KeptOutside.x


_state, _hooked_at_set_up = {}, torch.ones((), requires_grad=True)
_hooked_at_set_up.register_hook(lambda grad: grad * _state.pop("h").sum())


def behind_an_earlier_hook(h):
    _state["h"] = h.detach()
    return (h + 0) * _hooked_at_set_up


# An op saves each of these, under a version counter that no write to h moves.
ALIASES = {
    "data": lambda h: h.data,
    "numpy": lambda h: torch.from_numpy(h.detach().numpy()),
    "dlpack": lambda h: torch.from_dlpack(h.detach()),
    "unsafe_chunk": lambda h: h.unsafe_chunk(1)[0],
}
# Nothing that these do in the forward looks like the start of a reader.
QUIET_READERS = {
    "earlier_hook": behind_an_earlier_hook,
    **{name: lambda h, alias=alias: (h + 0) * alias(h) for name, alias in ALIASES.items()},
}
READERS = {
    "node_hook": behind_a_node_hook,
    "outside_the_ctx": KeptOutside.apply,
    "offloaded": offloaded,
    "view": lambda h: offloaded(h.t()[None].flatten(0, 1)).t(),
    "detached": detached,
    "complex": as_complex,
    "keyword": lambda h: checkpoint(lambda input: (input + 1).sin(), input=h, use_reentrant=False),
    "checkpoint": lambda h: checkpoint(lambda: h.sin(), use_reentrant=False),
    "reentrant": reentrant,
    "hook": hooked,
    "hook_that_lets_go": hooked_and_popped,
    "module_hook": behind_a_module_hook,
    "class": closed_over_by_the_class,
    **{f"ctx_{way}": lambda h, way=way: Square.apply(h, way) for way in KEPT},
}


class KeepsInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.x
