"""What would run on CUDA tensors, seen through fake ones."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

import safe_ops
from safe_ops._ops import draws

from ...table import each_op


@each_op()
@pytest.mark.parametrize("inplace", [False, True])
def test_compiled_graph_holds_no_cpu_tensor(op, inplace):
    devices = set()

    def collect(module, inputs):
        for graph in (m.graph for m in module.modules()):
            for value in tree_leaves([node.meta.get("example_value") for node in graph.nodes]):
                if isinstance(value, torch.Tensor):
                    devices.add(value.device.type)
        raise StopIteration("seen")

    torch.compiler.reset()
    operands = op.operands(torch.zeros(4, 9))
    with FakeTensorMode():
        x, *operands = (
            torch.empty(t.shape, dtype=t.dtype, device="cuda")
            for t in (torch.empty(4, 9), *operands)
        )
    compiled = torch.compile(
        lambda: op(x, *operands, inplace=inplace), backend=collect, fullgraph=True
    )
    with pytest.raises(Exception, match="seen"):
        compiled()
    assert devices == {"cuda"}


def test_dropout_scales_as_cudas_kernels_do():
    def single(value):
        return torch.tensor(value, dtype=torch.float32)

    differing = 0
    for p in (n / 100 for n in range(1, 100)):
        with FakeTensorMode():
            x = torch.empty(3, device="cuda")
            fused, in_place = (draws.draw(x, p, inplace)[1:] for inplace in (False, True))
        assert single(fused).tolist() == [single(1 / (1 - p)), (1 / single(1 - p).double()).float()]
        assert single(in_place).tolist() == [single(1 / (1 - p))] * 2
        differing += len(single(fused).unique()) - 1
    assert differing == 15


def test_converted_dropout_is_stocks_on_a_gpu(monkeypatch):
    ours = []
    monkeypatch.setattr(safe_ops.modules, "dropout", lambda x, *_: ours.append(x.device.type))
    with FakeTensorMode():
        for device in ("cuda", "cpu"):
            safe_ops.convert(torch.nn.Dropout())(torch.empty(3, device=device))
    assert ours == ["cpu"]
