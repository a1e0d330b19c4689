"""How a norm that ``fuse()`` has marked finds the activation after it, and runs with it."""
