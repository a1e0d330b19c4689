"""Checkpoints a model as a user would: by its own switch, or else its repeated blocks."""

import functools
from collections import Counter
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict
_SWITCHES: dict[str, tuple[Any, ...]] = {
    "activation_checkpointing_enable": (),
    # Older releases choose a reentrant checkpoint, which needs an input with a gradient.
    "gradient_checkpointing_enable": ({"use_reentrant": False},),
    "enable_gradient_checkpointing": (),
    "set_grad_checkpointing": (),
}


def _outermost(model: nn.Module, kinds: set[type]) -> list[nn.Module]:
    return [
        block
        for child in model.children()
        for block in ([child] if type(child) in kinds else _outermost(child, kinds))
    ]


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that have layers of their own, and whose class is listed repeatedly."""
    items = [item for m in model.modules() if isinstance(m, _CONTAINERS) for item in m.children()]
    counts = Counter(type(item) for item in items if any(True for _ in item.children()))
    kinds = {k for k, count in counts.items() if count > 1 and k.forward is not nn.Module.forward}
    return _outermost(model, kinds - {nn.Sequential}) or _outermost(model, kinds)


def _own_switch(model: Any) -> tuple[str, tuple[Any, ...]] | None:
    """A method and its arguments, in a model of transformers, diffusers or timm."""
    is_supported = getattr(model, "supports_gradient_checkpointing", True)
    found = ((name, given) for name, given in _SWITCHES.items() if hasattr(model, name))
    return next(found, None) if is_supported else None


def is_possible(model: nn.Module) -> bool:
    return bool(_own_switch(model) or repeated_blocks(model))


def switch_on(model: nn.Module) -> None:
    """Do this in a sandbox, which takes it off again."""
    if switch := _own_switch(model):
        return getattr(model, switch[0])(*switch[1])
    for block in repeated_blocks(model):
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def code_for(model: nn.Module) -> str:
    if switch := _own_switch(model):
        return f"model.{switch[0]}({', '.join(map(repr, switch[1]))})"
    blocks = set(repeated_blocks(model))
    named = [name for name, module in model.named_modules() if module in blocks]
    kinds = sorted({type(block).__name__ for block in blocks})
    chosen = f"[m for m in model.modules() if type(m).__name__ in {kinds}]"
    if sum(type(module).__name__ in kinds for module in model.modules()) != len(blocks):
        chosen = f"map(model.get_submodule, {named})"
    return (
        "import functools\nfrom torch.utils.checkpoint import checkpoint\n"
        f"for m in {chosen}:\n"
        "    m.forward = functools.partial(checkpoint, m.forward, use_reentrant=False)"
    )
