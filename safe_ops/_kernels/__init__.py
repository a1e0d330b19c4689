"""The operators, their formulas and layouts, and the backends that run them."""
