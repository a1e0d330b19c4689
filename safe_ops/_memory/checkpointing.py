"""Finds a model's repeated blocks, and checkpoints them as a user would."""

import functools
from collections import Counter
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict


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
    kinds = {
        kind
        for kind, count in counts.items()
        if count > 1 and kind.forward is not nn.Module.forward
    }
    return _outermost(model, kinds - {nn.Sequential}) or _outermost(model, kinds)


def has_own_switch(model: Any) -> bool:
    """As the models of transformers have. Theirs also turns the key cache off."""
    return hasattr(model, "gradient_checkpointing_enable") and getattr(
        model, "supports_gradient_checkpointing", False
    )


def switch_on(model: nn.Module) -> dict[str, Any]:
    """Do this in a sandbox, which takes it off again. It gives more keywords for the forward."""
    for block in repeated_blocks(model):
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    is_caching = has_own_switch(model) and getattr(model.config, "use_cache", False)
    return {"use_cache": False} if is_caching else {}


def code_for(model: nn.Module) -> str:
    if has_own_switch(model):
        if hasattr(model, "activation_checkpointing_enable"):
            return "model.activation_checkpointing_enable()"
        # Older releases choose a reentrant checkpoint, which needs an input with a gradient.
        return 'model.gradient_checkpointing_enable({"use_reentrant": False})'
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
