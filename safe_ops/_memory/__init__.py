"""``convert()``, ``recompute()`` and ``memory_report()``."""
