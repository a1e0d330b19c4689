"""``convert()`` and ``memory_report()``."""
