"""What torch.fx needs in order to trace our layers as stock's ops."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .. import _torch as internals


def _shallow_copy(module: nn.Module, cls: type[nn.Module]) -> nn.Module:
    copy = object.__new__(cls)
    vars(copy).update(vars(module))
    return copy


def _replacing(root: nn.Module, path: list[str], layer: nn.Module) -> nn.Module:
    """A copy of root with another layer at path. root itself is left as it is."""
    if not path:
        return layer
    copy, children = (_shallow_copy(root, type(root)), dict(internals.children_table(root)))
    children[path[0]] = _replacing(children[path[0]], path[1:], layer)
    internals.set_children_table(copy, children)
    return copy


def call_as_stock(
    layer: nn.Module, stock: type[nn.Module], input: Any, *args: Any, **kwargs: Any
) -> Any:
    """Record a call of a stock twin of layer, which shares its parameters.

    fx would trace through a class of ours. That fails on batch norm, and would fix the
    training flag of dropout for good.
    """
    tracer = input.tracer
    path = tracer.path_of_module(layer) if hasattr(tracer, "root") else ""
    if not path:
        return stock.forward(layer, input, *args, **kwargs)
    twin = _shallow_copy(layer, stock)
    internals.drop_forward_hooks(twin)  # They are being traced, so must not run twice.
    tracer.root = _replacing(tracer.root, path.split("."), twin)
    return tracer.create_proxy("call_module", path, (input, *args), kwargs)


def or_if_none(proxy: Any, default: Callable[[], Any]) -> Any:
    """fx traces an optional argument of the root as a tensor, though it may be None when run."""
    node = getattr(proxy, "node", None)
    if node is None or node.op != "placeholder" or node.args != (None,):
        return proxy
    return proxy.tracer.create_proxy("call_function", getattr, (proxy, "data", default()), {})
