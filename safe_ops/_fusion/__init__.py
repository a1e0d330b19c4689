"""How the norms that ``fuse()`` has marked run, and find their activations."""
