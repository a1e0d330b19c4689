"""Streams and graphs, with stand-ins that let the CPU rehearse the GPU's tests."""

import contextlib

import torch

from ..harness import DEVICE


@contextlib.contextmanager
def busy_side_stream():
    """A stream with a backlog, so that work sent to the wrong one would run too early."""
    if DEVICE == "cpu":
        yield
        return
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        yield
    torch.cuda.current_stream().wait_stream(stream)


def capture(work):
    """A function that replays work, and returns the tensors that it made."""
    if DEVICE == "cpu":
        return work
    with busy_side_stream():
        work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = work()
    return lambda: graph.replay() or results
