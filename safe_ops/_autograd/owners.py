"""How the ops learn what the saved-tensor hooks of a guard, or of ``recompute()``, allow.

Whoever pushes such hooks attaches an owner to the unpack hook. So the ops import nothing of theirs.
"""

import types
from typing import Any, Protocol


class Owner(Protocol):
    foreign: Any  # The hooks that are not ours, if these run together with any.

    def checks_readers(self, overwrite: Any) -> bool:
        """Have a guard judge a ``readers.Overwrite``. Say whether there is one."""

    def allow_overwrite(self, packed: Any) -> bool:
        """One of our in-place ops is about to overwrite this saved tensor. Say whether it may."""


def set_owner(unpack: Any, owner: Owner) -> None:
    unpack.safe_ops_owner = id(unpack), owner


def owner_of(unpack: Any) -> Any:
    """None for hooks that are not ours."""
    if isinstance(unpack, types.BuiltinFunctionType) and type(unpack.__self__) is tuple:
        unpack = unpack.__self__[-1]  # A hook of the extension's ends its tuple with Python's.
    identity, owner = getattr(unpack, "safe_ops_owner", (None, None))
    return owner if identity == id(unpack) else None  # functools.wraps() copies attributes.


def is_foreign(unpack: Any) -> bool:
    """Whether stock would have saved under hooks as well, and so would check nothing."""
    return unpack is not None and not ((owner := owner_of(unpack)) and not owner.foreign)
