"""``protect()`` and ``diagnose()``: saved-tensor hooks over a write barrier."""

from .diagnosing import diagnose
from .errors import InplaceError, StaleParameterWarning
from .protecting import protect

__all__ = ["InplaceError", "StaleParameterWarning", "diagnose", "protect"]
