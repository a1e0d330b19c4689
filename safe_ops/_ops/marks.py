"""How a converted layer is known. It keeps its stock type, and carries a mark."""

import abc
from typing import Any

# The attribute of a converted layer. Pickles hold this name. In those of format 1 it is
# True, on a layer of a Safe class.
MARK = "_safe_ops_converted"


class StandsForConverted(abc.ABCMeta):
    """The metaclass of a Safe class, of which a converted stock layer is an instance too."""

    def __instancecheck__(cls, instance: Any) -> bool:
        safe = getattr(getattr(instance, "__dict__", {}).get(MARK), "safe", None)
        return safe is cls or super().__instancecheck__(instance)
