"""Side streams and CUDA graphs."""

import contextlib

import torch


@contextlib.contextmanager
def busy_side_stream():
    """A stream with a backlog, so that work sent to the wrong one would run too early."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        yield
    torch.cuda.current_stream().wait_stream(stream)


def capture(work):
    """A function that replays work, and returns the tensors that it made."""
    with busy_side_stream():
        work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = work()
    return lambda: graph.replay() or results
