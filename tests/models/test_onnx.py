import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch.testing import assert_close

import safe_ops

from ..interop.networks import EveryOp, Network, images


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("way", ["modules", "convert", "patch"])
def test_onnx_graph_holds_standard_ops_and_runs(tmp_path, way, dynamo):
    model, path = ((EveryOp() if way == "modules" else Network()).eval(), tmp_path / "model.onnx")
    if way == "modules" and not dynamo:  # That exporter has no threshold, stock's included.
        del model.unary[0]
    if way == "convert":
        safe_ops.convert(model)
    if way == "patch":
        safe_ops.patch(ops="all")
    torch.onnx.export(model, (images(),), path, input_names=["x"], dynamo=dynamo)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    x = images()
    (out,) = ReferenceEvaluator(onnx.load(path)).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(out), model(x))


def test_k_largest_and_a_fused_norm_export():
    class Router(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = safe_ops.SafeBatchNormAct1d(6, activation="relu6")

        def forward(self, x):
            return safe_ops.masked_fill(safe_ops.scatter_onehot(self.norm(x), k=4), x > 1, -3.0)

    model, x = Router().eval(), torch.randn(5, 6)
    graph = torch.onnx.export(model, (x,), input_names=["x"]).model_proto
    (out,) = ReferenceEvaluator(graph).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(out), model(x))
