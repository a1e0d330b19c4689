"""``protect()`` and ``diagnose()``: what each does with a saved tensor, and tells the user."""

from .diagnosing import diagnose
from .errors import InplaceError, StaleParameterWarning
from .protecting import protect

__all__ = ["InplaceError", "StaleParameterWarning", "diagnose", "protect"]
