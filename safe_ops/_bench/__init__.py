"""``python -m safe_ops bench``. The benchmarks in a checkout use the same code."""
