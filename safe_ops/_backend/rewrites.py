"""The rewrites, in the order in which they run. Each changes a graph in place."""

import operator
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from .. import _torch as internals
from .._ops import compiled
from .._ops.norm import Kind
from .._torch import stock
from . import calls, nodes
from .calls import Plan
from .nodes import SUMS, SUMS_IN_PLACE, convolution, has_shape, input_of, only_user, value

_POOL = {"stride": None, "padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False}


def _replace(old: list[Node], target: Any, *args: Any, **kwargs: Any) -> None:
    """Put one call in the place of a chain of nodes, where the last of them stood."""
    graph = old[-1].graph
    with graph.inserting_before(old[-1]):
        new = graph.call_function(target, args, kwargs)
    new.meta = old[-1].meta
    old[-1].replace_all_uses_with(new)
    for node in reversed(old):
        graph.erase_node(node)


def _fused(graph: Graph) -> Iterator[tuple[Any, Plan]]:
    """From the last, so that a shortcut's norm takes the sum and no norm has to move."""
    return ((node, plan) for node in [*reversed(graph.nodes)] if (plan := nodes.plan_of(node)))


def drop_questions(graph: Graph) -> None:
    """Dynamo has answered these, but leaves their nodes, which would count as users."""
    for node in list(graph.nodes):
        if node.target in (getattr, internals.is_transforming) and not node.users:
            graph.erase_node(node)


def mask_our_activations(graph: Graph) -> None:
    """Under Dynamo ours are stock's between two marks. Here they can be themselves again."""
    for mark in graph.find_nodes(op="call_function", target=compiled.after_op_):
        node = mark.args[0]
        if mark.prev is node and (activation := nodes.activation_of(node)):
            graph.erase_node(mark)
            if node.prev.target is compiled.before_write_:
                graph.erase_node(node.prev)
            _replace([node], calls.activate, input_of(node), *activation)


def follow_results(graph: Graph) -> None:
    """Where an op returns its very input, let what comes later use the op's node, or skip it."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    for node in places:
        activation = nodes.activation_of(node)
        if node.target is stock.dropout:
            given = nodes.arguments(node, {"input": None, "p": 0.5, "training": True, "inplace": 0})
            if given and (given["p"] == 0 or given["training"] is False):
                node.replace_all_uses_with(given["input"])
                graph.erase_node(node)
        elif nodes.operands(node, SUMS_IN_PLACE) or (activation and activation.inplace):
            for user in [user for user in input_of(node).users if places[user] > places[node]]:
                user.replace_input_with(input_of(node), node)


def fuse_norms(graph: Graph) -> None:
    for node in [node for node in graph.nodes if node.target in nodes.NORMS]:
        kind, defaults = nodes.NORMS[node.target]
        given = nodes.arguments(node, defaults)
        if value(node) is None or value(given.get("input")) is None:
            node.meta["safe_ops"] = "its input is not a plain tensor"
        elif kind is Kind.INSTANCE and (given["running_mean"] or not given.pop("use_input_stats")):
            node.meta["safe_ops"] = "it is an instance norm with running statistics"
        else:
            given.pop("cudnn_enabled", None)
            _replace([node], Plan(nodes.name_of(node), kind, value(node).dtype).run, **given)


def _is_for_each_plane(term: Node, x: Node, samples: Any = 1) -> bool:
    shape = value(x).size(1), *[1] * (value(x).dim() - 2)
    return any(has_shape(value(term), (*first, *shape)) for first in ((), (1,), (samples,)))


def fuse_frozen_norms(graph: Graph) -> None:
    """``x * scale + shift``, where neither of those is trained."""
    for total in list(graph.nodes):
        product, shift = nodes.operands(total, SUMS) or (None, None)
        x, scale = nodes.operands(product, nodes.PRODUCTS) or (None, None)
        if x is None or only_user(product) is not total or value(x).dim() < 4:
            continue
        if all(
            _is_for_each_plane(term, x)
            and value(term).dtype == value(total).dtype
            and value(term).is_floating_point()
            and not value(term).requires_grad
            for term in (scale, shift)
        ) and nodes.may_move([x, scale], product, total):
            plan = Plan(nodes.name_of(total), Kind.FROZEN, value(total).dtype)
            _replace([product, total], plan.run, input=x, weight=scale, bias=shift, training=False)


def join_sums(graph: Graph) -> None:
    for node, plan in _fused(graph):
        total = only_user(node)
        if not (pair := nodes.operands(total, SUMS | SUMS_IN_PLACE)):
            continue
        leads, in_place = pair[1] is node, total.target in SUMS_IN_PLACE
        other = pair[0] if leads else pair[1]
        # A sum may write only what nobody else can see, and what its maker has not saved.
        is_spare = (convolution(other) or nodes.plan_of(other)) and only_user(other)
        if (
            has_shape(value(other), value(node).shape)
            and value(other).dtype == plan.dtype
            and (is_spare or not (leads and in_place))
            and nodes.may_move(node.all_input_nodes, node, total)
        ):
            plan.add, plan.residual_leads = operator.iadd if in_place else operator.add, leads
            _replace([node, total], plan.run, **node.kwargs, residual=other)


def join_activations(graph: Graph) -> None:
    for node, plan in _fused(graph):
        activation = nodes.activation_of(user := only_user(node))
        if activation and nodes.may_move(node.all_input_nodes, node, user):
            plan.activation = activation
            _replace([node, user], plan.run, **node.kwargs)


def fold_addends(graph: Graph) -> None:
    """A convolution's bias, and a term such as a time embedding, only move a norm's statistics."""
    for node, plan in _fused(graph):
        total, addends = node.kwargs["input"], []
        x, term = nodes.operands(total, SUMS | SUMS_IN_PLACE) or (total, None)
        is_alone = only_user(x) and only_user(total) and node.kwargs.get("residual") is not total
        # Where a size is 1, a sum can change the strides.
        if not (is_alone and convolution(x)) or any(map(nodes.is_one, value(x).shape[1:])):
            continue
        if term is not None:
            samples = value(x).size(0) if plan.kind in (Kind.GROUP, Kind.INSTANCE) else 1
            is_alike = value(total).dtype == value(x).dtype and _is_for_each_plane(term, x, samples)
            if not (is_alike and nodes.may_move([term], total, node)):
                continue
            node.update_kwarg("input", x)
            graph.erase_node(total)
            addends.append(term)
        bias: Any = convolution(x).get("bias")
        if value(bias) is not None and nodes.may_move([bias], x, node):
            x.update_arg(2, None) if len(x.args) > 2 else x.update_kwarg("bias", None)
            addends.append(bias)
        node.update_kwarg("addends", tuple(addends))


def _may_save(node: Node, x: Node, outer: set[Any]) -> bool:
    """Whether x will never be overwritten, so that it can be saved where stock saves a copy."""
    if not value(node).requires_grad:
        return True
    memory = nodes.memory_of([x])
    later = (given for each in nodes.after(node) for given in each.all_input_nodes)
    is_unwritten = not internals.version_of(value(x)) or memory.isdisjoint(nodes.memory_of(later))
    return is_unwritten and memory.isdisjoint(outer)


def keep_types_and_layouts(graph: Graph) -> None:
    """Skip a cast or a change of layout of stock's, where every user would undo it."""
    ends = [node for node in graph.nodes if node.op in ("placeholder", "get_attr")]
    outer = nodes.memory_of([*ends, *graph.find_nodes(op="output")[0].all_input_nodes])
    for node, plan in _fused(graph):
        x, users = node.kwargs["input"], list(node.users)
        are_layers = all(
            (convolution(user) or user.target is F.linear)
            and [*user.args, *user.kwargs.values()].count(node) == 1
            and input_of(user) is node
            for user in users
        )
        if plan.kind is Kind.BATCH or "residual" in node.kwargs or not (users and are_layers):
            continue
        if plan.kind is Kind.FROZEN or _may_save(node, x, outer):
            if all(getattr(value(user), "dtype", None) == value(x).dtype for user in users):
                plan.dtype = value(x).dtype
            # A convolution whose weight is channels-last gives that layout, whatever its input's.
            weights = [value(convolution(user).get("weight")) for user in users]
            plan.keeps_layout = all(
                w is not None and w.dim() > 3 and w.stride(1) == 1 < w.size(1) == w.stride(-1)
                for w in weights
            )


def pool_with_our_kernels(graph: Graph) -> None:
    for node in [
        node for node in graph.nodes if node.target in (stock.max_pool2d, torch.max_pool2d)
    ]:
        given = nodes.arguments(node, {"input": None, "kernel_size": None, **_POOL})
        if given.pop("return_indices", None) is False:
            _replace([node], calls.max_pool2d, *given.values())


def count_at_once(graph: Graph) -> None:
    """Advance the batch norms' counters in one launch, where nothing else reads them."""
    inputs = graph.find_nodes(op="placeholder")
    holders = Counter(memory for node in inputs for memory in nodes.memory_of([node]))
    steps = [
        step
        for step in graph.find_nodes(op="call_method", target="add_")
        if (count := step.args[0]).op == "placeholder"
        and (step.args[1:], step.kwargs, only_user(count), len(step.users)) == ((1,), {}, step, 0)
        and getattr(value(count), "dtype", None) == torch.int64
        and [holders[memory] for memory in nodes.memory_of([count])] == [1]
    ]
    if len(steps) > 1:
        _replace([*steps[1:], steps[0]], internals.add_to_each, [s.args[0] for s in steps], 1)


REWRITES = (
    drop_questions,
    mask_our_activations,
    follow_results,
    fuse_norms,
    fuse_frozen_norms,
    join_sums,
    join_activations,
    fold_addends,
    keep_types_and_layouts,
    pool_with_our_kernels,
    count_at_once,
)
