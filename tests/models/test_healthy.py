"""diagnose() reports nothing on a training step of any model that the benchmarks use."""

import pytest
import torch

import safe_ops
from benchmarks.models import TASKS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", TASKS)
def test_training_step_has_no_fault(name):
    task = TASKS[name][0]("cpu")
    trained = [parameter for parameter in task.model.parameters() if parameter.requires_grad]
    with safe_ops.diagnose() as guard:
        task.loss().backward()
        torch.optim.SGD(trained, 1e-4, momentum=0.9).step()
    assert guard.faults == [] and any(parameter.grad.any() for parameter in trained)
