"""``patch()``, and what each of its names overrides."""
