import json

import pytest

from safe_ops._kernels.formulas import FORMULAS

from ...harness import ROOT, python


@pytest.mark.parametrize("architecture", ["80", "90"])
def test_every_kernel_compiles_once_in_each_type(architecture):
    report = json.loads(
        python("-m", "tests.gpu.offline.compile_triton", architecture, cwd=ROOT).stdout
    )
    kernels = report["kernels"]
    assert len(kernels) == 1 + 4 * (len(FORMULAS) + 1)
    assert report["recompiled"] == 0
    assert [k for k, code in kernels.items() if k.startswith("map") and not code["wide"]] == []
    assert [k for k, code in kernels.items() if code["spills"]] == []
