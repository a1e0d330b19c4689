"""Reads the nodes of Dynamo's graph, however the model has spelt them."""

import inspect
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.multiprocessing.reductions import StorageWeakRef

from .. import _torch as internals
from .._kernels.activations import ACTIVATIONS, Activation, recognise
from .._ops.norm import Kind
from .._torch import stock
from . import calls


def _defaults(function: Any) -> dict[str, Any]:
    return {name: p.default for name, p in inspect.signature(function).parameters.items()}


def _spellings(names: str) -> set[Any]:
    """Each op as a function, and as a method, whose node has the name for its target."""
    homes = torch, F, stock, operator, None
    return {getattr(home, name, name) for name in names.split() for home in homes}


_IN_ATEN = "input weight bias running_mean running_var {} momentum eps cudnn_enabled"
# Each with its parameters and their defaults.
NORMS: dict[Any, tuple[Kind, dict[str, Any]]] = {
    stock.batch_norm: (Kind.BATCH, _defaults(stock.batch_norm)),
    stock.group_norm: (Kind.GROUP, _defaults(stock.group_norm)),
    F.instance_norm: (Kind.INSTANCE, _defaults(F.instance_norm)),
    torch.batch_norm: (Kind.BATCH, dict.fromkeys(_IN_ATEN.format("training").split())),
    torch.group_norm: (Kind.GROUP, {**_defaults(stock.group_norm), "cudnn_enabled": True}),
    torch.instance_norm: (Kind.INSTANCE, dict.fromkeys(_IN_ATEN.format("use_input_stats").split())),
}
# A layer's constructor takes what its op does after the input.
_ACTIVATIONS = {
    target: (row.op, {"input": None, **_defaults(row.layers[-1]), "inplace": bool(suffix)})
    for row in ACTIVATIONS.values()
    for suffix in ("", "_")
    for target in _spellings(row.op + suffix)
} | {stock.relu6: ("hardtanh", {"input": None, "inplace": False, "min_val": 0.0, "max_val": 6.0})}
SUMS, SUMS_IN_PLACE, PRODUCTS = _spellings("add"), _spellings("add_ iadd"), _spellings("mul")
_CONVOLUTIONS = _spellings(
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
)
# These switch no mode, draw no random numbers, and touch no tensor that they are not given.
_LOCAL = {calls.activate, *NORMS, *_ACTIVATIONS, *SUMS, *SUMS_IN_PLACE, *PRODUCTS, *_CONVOLUTIONS}
_LOCAL |= _spellings("linear avg_pool2d max_pool2d pad interpolate cat getitem reshape view size")
_LOCAL |= _spellings("unsqueeze to item sub rsqrt")


def value(argument: Any) -> Any:
    """The fake tensor that a node gives, or None for anything else, such as a subclass."""
    example: Any = argument.meta.get("example_value") if isinstance(argument, Node) else None
    return example if internals.is_fake(example) and example.layout == torch.strided else None


def calls_one_of(node: Any, targets: Any) -> bool:
    return getattr(node, "op", "") in ("call_function", "call_method") and node.target in targets


def arguments(node: Node, defaults: dict[str, Any]) -> dict[str, Any]:
    """By name. It is empty if the call has any other, such as ``out``."""
    if len(node.args) > len(defaults) or not node.kwargs.keys() <= defaults.keys():
        return {}
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


def input_of(node: Node) -> Any:
    return node.args[0] if node.args else node.kwargs.get("input")


def operands(node: Any, targets: set[Any]) -> tuple[Any, ...]:
    """The two tensors of a plain sum or product, or nothing."""
    given = arguments(node, {"input": None, "other": None}) if calls_one_of(node, targets) else {}
    pair = tuple(each for each in given.values() if value(each) is not None)
    return pair if len(set(pair)) == 2 else ()


def convolution(node: Node) -> dict[str, Any]:
    """Its input, weight and bias, if the node is one over a batch of plain tensors."""
    given = {**dict(zip(("input", "weight", "bias"), node.args, strict=False)), **node.kwargs}
    x, weight = value(given.get("input")), value(given.get("weight"))
    is_batch = x is not None and weight is not None and x.dim() == weight.dim()
    return given if is_batch and calls_one_of(node, _CONVOLUTIONS) else {}


def activation_of(node: Any) -> Activation | None:
    if calls_one_of(node, [calls.activate]):
        return Activation(*node.args[1:])
    if not calls_one_of(node, _ACTIVATIONS) or len(node.all_input_nodes) != 1:
        return None
    op, defaults = _ACTIVATIONS[node.target]
    return recognise(op, given) if (given := arguments(node, defaults)) else None


def plan_of(node: Node) -> calls.Plan | None:
    plan = getattr(node.target, "__self__", None)
    return plan if isinstance(plan, calls.Plan) else None


def only_user(node: Node) -> Any:
    """The graph's outputs count as users."""
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_one(size: Any) -> bool:
    return guard_or_false(size == 1)


def has_shape(tensor: Tensor, shape: tuple[Any, ...]) -> bool:
    same = map(operator.eq, tensor.shape, shape)
    return tensor.dim() == len(shape) and all(map(guard_or_false, same))


def memory_of(nodes: Iterable[Node]) -> set[Any]:
    examples: list[Any] = [node.meta.get("example_value") for node in nodes]
    parts = (t for each in examples for t in (each if isinstance(each, list | tuple) else [each]))
    tensors = (t for t in parts if internals.is_fake(t) and t.layout == torch.strided)
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}


def after(node: Node, end: Node | None = None) -> Iterator[Node]:
    while (node := node.next) is not end and node.op != "root":
        yield node


def may_move(read: Iterable[Node], start: Node, end: Node) -> bool:
    """Whether an op that reads or writes these may run at the end in place of the start."""
    memory = memory_of(read)
    return all(
        (calls_one_of(node, _LOCAL) or plan_of(node) or node.op == "get_attr")
        and memory.isdisjoint(memory_of(node.all_input_nodes))
        for node in after(start, end)
    )


def name_of(node: Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1].removeprefix("L['self'].") if paths else node.name
