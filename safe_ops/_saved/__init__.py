"""Saved tensors: the hook stack, the record of each, and who is about to write it."""
