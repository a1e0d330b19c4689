"""How many norms fuse, in one model of each of timm's and torchvision's families.

``python -m benchmarks.families [TEXT]`` also compares each with stock in float64, and exits with 1
if any differs. "Feeding" norms go straight into an activation that we cover, and "joined" ones
run as one op with their activation. The backend also joins those that go through a sum.
"""

import contextlib
import copy
import functools
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import timm
import torch
import torchvision
from torch import nn

import safe_ops
from safe_ops._autograd import graph
from safe_ops._fusion import calls
from safe_ops._fusion.norms import fuse_layer

_SMALL = re.compile(r"atto|femto|pico|nano|tiny|ti|xx?s|small|micro|mini|lite|_s|_t|0|1[0-8]|26")
_ACTIVATION = re.compile(r"(Relu|Hardtanh|LeakyRelu|Silu|Hardswish|Gelu|Mish)Backward\d")
_NORMS = "NativeBatchNormBackward0", "NativeGroupNormBackward0"
_MOST_TRIED = 5


def _families() -> Iterator[tuple[str, Callable[[str], nn.Module], list[str]]]:
    for module in timm.list_modules():
        yield f"timm/{module}", timm.create_model, timm.list_models(module=module)
    names = defaultdict(list)
    for name in torchvision.models.list_models(torchvision.models):
        names[torchvision.models.get_model_builder(name).__module__.rpartition(".")[2]].append(name)
    for module, listed in names.items():
        yield f"torchvision/{module}", torchvision.models.get_model, listed


def _size(create: Callable[[str], nn.Module], name: str) -> float:
    """Its number of weights, or infinity if it has no norm that is covered."""
    try:
        with torch.device("meta"):
            model = create(name)
    except (RuntimeError, NotImplementedError):  # Its constructor reads a value.
        model = create(name)
    model.apply(fuse_layer)
    has_norms = any(map(calls.is_marked, model.modules()))
    return sum(p.numel() for p in model.parameters()) if has_norms else torch.inf


def _images(model: nn.Module) -> torch.Tensor:
    """The smallest that the model takes, of a few usual sizes."""
    own = getattr(model, "pretrained_cfg", {}).get("input_size", [299])[-1]
    for side in (64, 128, 224):
        with contextlib.suppress(RuntimeError, AssertionError, ValueError), torch.no_grad():
            model(x := torch.randn(3, 3, side, side).double())
            return x
    return torch.randn(3, 3, own, own).double()


def _step(model: nn.Module, x: torch.Tensor) -> tuple[Any, int, Counter[str]]:
    """The results, how many of stock's norms feed a covered activation, and the nodes."""
    torch.manual_seed(0)
    out = model(x)
    loss = (torch.stack(tuple(out)) if isinstance(out, tuple) else out).sub(1).square().mean()
    fed = {
        source
        for node in graph.walk([loss.grad_fn], set())
        for source in graph.inputs_of(node)
        if _ACTIVATION.fullmatch(node.name()) and source.name() in _NORMS
    }
    names = Counter(node.name() for node in graph.walk([loss.grad_fn], set()))
    grads = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return (loss, grads, list(model.buffers())), len(fed), names


def main(only: str = "") -> int:
    warnings.simplefilter("ignore")
    totals, failures = Counter[str](), 0
    print(
        "| model | norms | feeding | joined by fuse() | on the backend | joined by it | as stock |"
    )
    print("|---|---|---|---|---|---|---|")
    for family, create, names in (each for each in _families() if only in each[0]):
        likely = sorted(names, key=lambda name: (not _SMALL.search(name), len(name)))[:_MOST_TRIED]
        size = functools.cache(functools.partial(_size, create))
        if not likely or size(name := min(likely, key=size)) == torch.inf:
            continue
        stock = create(name).double()
        x = _images(stock)
        fused = safe_ops.fuse(copy.deepcopy(stock))
        torch.compiler.reset()
        compiled: Any = torch.compile(copy.deepcopy(stock), backend="safe_ops")
        with calls.recording() as records:
            (wanted, feeding, before), (got, *_) = _step(stock, x), _step(fused, x)
        rewritten, _, after = _step(compiled, x)
        try:
            torch.testing.assert_close([got, rewritten], [wanted] * 2, rtol=1e-5, atol=1e-7)
            verdict = "yes"
        except AssertionError as error:
            verdict, failures = " ".join(str(error).split()), failures + 1
        counts = {
            "norms": sum(before[name] for name in _NORMS),
            "feeding": feeding,
            "by fuse()": sum(records.values()),
            "on the backend": sum(n for name, n in after.items() if "NormActBackward" in name),
            "by the backend": sum(
                n - after[name] for name, n in before.items() if _ACTIVATION.fullmatch(name)
            ),
        }
        totals.update(counts, models=1)
        print(
            f"| {family}: {name} |",
            *(f"{n} |" for n in counts.values()),
            f"{verdict} |",
            flush=True,
        )
    print(f"| all {totals.pop('models')} |", *(f"{n} |" for n in totals.values()), "|")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
