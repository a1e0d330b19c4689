"""``memory_report()``: the bytes that each layer keeps for backward."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch_internals as internals
from .._ops.marks import MARK
from .._patch import patching
from .convert import check_model, convert_layer, revert_layer

_COLUMNS = ("stock", "convert()", '+ patch(ops="all")')


def _storages(tensor: Tensor) -> Iterator[tuple[int, int]]:
    if tensor.layout == torch.strided:
        yield internals.storage_id(tensor), tensor.untyped_storage().nbytes()


def _copied(value: Any) -> Any:
    """An input that a first layer may overwrite, with no tie to the caller's graph."""
    if isinstance(value, Tensor):
        return value.detach().requires_grad_(value.requires_grad).clone()
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return {k: _copied(v) for k, v in value.items()} if type(value) is dict else value


@contextlib.contextmanager
def _sandboxed(model: nn.Module, inputs: tuple[Any, ...]) -> Iterator[None]:
    """Let a forward update copies of the model's state, and of the random state."""
    tensors = [*model.parameters(), *model.buffers(), *inputs]
    others = {t.device for t in tensors if isinstance(t, Tensor) and not (t.is_cpu or t.is_meta)}
    kind = next((device.type for device in others), "cuda")
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng([d.index for d in others], device_type=kind))
        for layer in model.modules():
            parameters, buffers = internals.state_tables(layer)
            undo.callback(buffers.update, dict(buffers))
            buffers.update({k: v.clone() for k, v in buffers.items() if v is not None})
            if getattr(layer, "max_norm", None) is not None:  # A lookup rescales its table.
                undo.callback(parameters.update, dict(parameters))
                parameters.update(
                    {
                        k: nn.Parameter(v.detach().clone(), v.requires_grad)
                        for k, v in parameters.items()
                    }
                )
        yield


def bytes_kept(model: nn.Module, *inputs: Any) -> Counter[str]:
    """Bytes saved by one forward, by the layer that first saved each storage.

    Parameters and buffers are not counted, since they are kept in any case.
    """
    kept: Counter[str] = Counter()
    running, alive = [""], []
    with _sandboxed(model, inputs), contextlib.ExitStack() as undo:
        state = (*model.parameters(), *model.buffers())
        seen = {key for tensor in state for key, _ in _storages(tensor)}

        def pack(tensor: Tensor) -> Tensor:
            for key, size in _storages(tensor):
                if key not in seen:
                    seen.add(key)
                    kept[running[-1]] += size
            alive.append(tensor.detach())  # Or another storage could take its identity.
            return alive[-1]

        def follow(name: str, layer: nn.Module) -> None:
            def enter(*_: Any) -> None:
                running.append(name)
                kept[name] += 0

            def leave(*_: Any) -> None:
                running.pop()

            undo.enter_context(layer.register_forward_pre_hook(enter))
            undo.enter_context(layer.register_forward_hook(leave))

        for name, layer in model.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                follow(name, layer)
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
            model(*_copied(inputs))
    return kept


def _measure(model: nn.Module, inputs: tuple[Any, ...]) -> list[Counter[str]]:
    layers = list(model.modules())
    before = [(type(layer), vars(layer).get(MARK)) for layer in layers]
    ways = (revert_layer, ()), (convert_layer, ()), (convert_layer, patching.ALL)
    columns = []
    try:
        for prepare, patched in ways:
            for layer in layers:
                prepare(layer)
            with internals.running_eagerly(), patching.exactly(patched):
                columns.append(bytes_kept(model, *inputs))
    finally:
        for layer, (cls, mark) in zip(layers, before, strict=True):
            revert_layer(layer)
            vars(layer).update({MARK: mark} if mark else {})
            if type(layer) is not cls:
                layer.__class__ = cls
    return columns


def memory_report(model: nn.Module, *inputs: Any) -> None:
    """Print the bytes that each layer keeps for backward: stock, converted, and patched too.

    Runs ``model(*inputs)`` three times. The model, its buffers, the inputs, the random
    state, the patch and all compiled code are left as they were.

    >>> x = torch.ones(8, 1000, requires_grad=True)
    >>> memory_report(nn.Sequential(nn.ReLU()), x)
    layer            stock  convert()  + patch(ops="all")
    0 (ReLU)        32,000      1,002               1,002
    total bytes     32,000      1,002               1,002
    share of stock   1.000      0.031               0.031
    """
    check_model("memory_report", model)
    if any(nn.parameter.is_lazy(t) for t in (*model.parameters(), *model.buffers())):
        raise ValueError("memory_report: the model has lazy layers. Run it once first.")
    columns = _measure(model, inputs)
    layers = dict(model.named_modules())
    rows = [["layer", *_COLUMNS]]
    for name in {name: None for column in columns for name in column}:
        if any(column[name] for column in columns):
            label = f"{name or 'model'} ({type(layers[name]).__name__})"
            rows.append([label, *(f"{column[name]:,}" for column in columns)])
    totals = [column.total() for column in columns]
    rows.append(["total bytes", *(f"{total:,}" for total in totals)])
    if totals[0]:
        rows.append(["share of stock", *(f"{total / totals[0]:.3f}" for total in totals)])
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for label, *cells in rows:
        print(label.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")
