"""``torch.compile(model, backend="safe_ops")``: Dynamo's graph, rewritten to our fused ops.

It generates no code. The graph then runs eagerly under ordinary autograd, so a double backward,
``protect()`` and ``recompute()`` work as they do without it. The graph is not functional: it has
in-place ops, views, and nodes that switch autocast. What a rewrite cannot prove, it leaves alone.
"""

import logging
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from .. import _torch as internals
from .._autograd.graph import frames
from .._kernels import backends
from . import nodes
from .rewrites import REWRITES

_log = logging.getLogger("safe_ops")
_warned: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_NORMS = "BatchNorm", "GroupNorm", "InstanceNorm"
_NO_NORM = (
    "safe_ops: the compiler's backend found no batch, group or instance norm to fuse. "
    "For this model, torch.compile's default backend is the better choice."
)


def _warn_if_there_is_no_norm(module: fx.GraphModule) -> None:
    """A graph may be one of many, so this looks at the outermost module that is being called."""
    code = internals.module_call_code()
    model = [module, *(frame.f_locals["self"] for frame in frames() if frame.f_code is code)][-1]
    names = {cls.__name__ for layer in model.modules() for cls in type(layer).__mro__}
    if model not in _warned and not any(norm in name for name in names for norm in _NORMS):
        _warned.add(model)
        warnings.warn(_NO_NORM, stacklevel=2)


def compile_graph(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    internals.require("compile")
    # Run as they are, Dynamo's checkpoint draws other noise, and its Function loses derivatives.
    for node in module.graph.nodes:
        internals.skip_frame_for(node.target)
    if backends.extension() is None:
        _log.info("With no extension, the graph runs as it is.")
        return module.forward
    for rewrite in REWRITES:
        rewrite(module.graph)
    fused = sum(1 for node in module.graph.nodes if nodes.plan_of(node))
    left = [node for node in module.graph.nodes if node.target in nodes.NORMS]
    _log.info("Fused %d of the graph's %d norms.", fused, fused + len(left))
    for node in left:
        _log.info("%s is not fused, because %s.", nodes.name_of(node), node.meta["safe_ops"])
    if not (fused or left):
        _warn_if_there_is_no_norm(module)
    module.recompile()
    return module.forward
