"""How an op runs: its route, its argument checks and its autograd node."""
