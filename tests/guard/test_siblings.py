"""diagnose() explains each sibling of the in-place error, and its cures work."""

import contextlib
import pickle
import re
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointError, checkpoint

import safe_ops
from safe_ops import InplaceError, diagnose, protect
from safe_ops._guard import advice

from ..harness import copy_all
from . import siblings
from .siblings import CASES, PROTECT

each_case = pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))


def diagnosed(run):
    guard = diagnose().start()
    try:
        with pytest.raises(InplaceError) as caught:
            run()
    finally:
        guard.stop()
    assert guard.faults == [caught.value]
    return caught.value


@each_case
def test_names_the_kind_and_the_line_in_stocks_words(extension, case):
    error = diagnosed(case.run)
    assert error.kind == case.kind
    assert f"{siblings.__file__}:{case.culprit}\n" in str(error)
    assert len(str(error).splitlines()) <= 20
    if case.stock:
        with pytest.raises(RuntimeError, match=case.stock) as stock:
            case.run()
        assert isinstance(error, stock.type) and type(error.__cause__) is stock.type
        assert case.stock in str(error) and case.stock in str(error.__cause__)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.kind) == (type(error), str(error), error.kind)


def cure_of(case):
    return " ".join(str(diagnosed(case.run)).partition("Cure:")[2].split())


@each_case
def test_every_cure_in_the_message_works(extension, case):
    """The first cure, with every saved tensor copied, gives the gradients that were meant."""
    text = cure_of(case)
    assert [words for words in case.misfits if words in text] == []
    with (
        copy_all()
        if case.kind not in ("recomputation", "hooked_output")
        else contextlib.nullcontext()
    ):
        meant = case.run(case.cures[0])
    for cure in case.cures:
        assert cure in text
        got = protect(case.run)() if cure == PROTECT else diagnose(case.run)(cure)
        torch.testing.assert_close(got, meant)


def test_every_cure_text_is_applied_to_two_programs():
    cures = [cure_of(case) for case in CASES.values()]
    for name, text in vars(advice).items():
        if name.isupper() and name not in ("PARAMETER", "_RERUN"):  # These only wrap others.
            words = max(re.split(r"{\w+}", text), key=len).strip()
            assert sum(words in cure for cure in cures) >= 2, name


def test_out_of_place_comes_with_its_effect_on_an_alias():
    assert "changes the forward" in cure_of(CASES["another_name_reads_the_sum"])


def test_one_write_is_one_fault(extension, capsys):
    with diagnose(keep_going=True) as guard:
        CASES["weights_restored_after_each_task"].run()
        hidden = torch.ones(2, requires_grad=True).relu()
        (hidden.sin() + hidden.add_(1)).sum().backward()
    assert [fault.kind for fault in guard.faults] == ["parameter", "shared_input"]


@pytest.mark.parametrize("how", ["backward", "grad"])
def test_hook_may_write_a_gradient_of_its_own(extension, how):
    x = torch.zeros(4, requires_grad=True)
    with diagnose():
        hidden = x * 2
        hidden.register_hook(lambda grad: grad.mul_(3))
        loss = hidden.sin().sum()
        grads = (
            torch.autograd.grad(loss, [x, hidden]) if how == "grad" else [loss.backward() or x.grad]
        )
    assert grads[0].tolist() == [6] * 4


def test_last_op_may_read_what_differs_by_design(extension):
    x, norm = torch.randn(4, 3, requires_grad=True), nn.BatchNorm1d(3)
    rows = torch.arange(4)[:, None].expand(4, 3)
    for block in (norm, lambda x: torch.empty(4, 3).scatter(0, rows, x), nn.RReLU(inplace=True)):
        with diagnose():
            sum(
                checkpoint(lambda x, f=block: f(x * 2), x, use_reentrant=False) for _ in range(2)
            ).sum().backward()
    assert x.grad.isfinite().all()


@pytest.mark.parametrize(
    "name", ["state_carried_with_retain_graph", "policy_with_old_log_probabilities"]
)
def test_warning_says_to_detach_a_carried_tensor(extension, name):
    with pytest.warns(safe_ops.StaleParameterWarning) as caught, protect():
        CASES[name].run()
    message = str(caught[0].message)
    assert "detach() it between the steps" in message and "diagnose() tells which" in message


def test_warning_keeps_its_advice_for_two_losses(extension):
    with pytest.warns(safe_ops.StaleParameterWarning, match="inputs="), protect():
        CASES["critic_stepped_between_two_losses"].run()


def test_error_outside_any_op_is_explained_when_the_block_ends(extension):
    with torch.inference_mode():
        table = torch.ones(2)
    save = type(
        "Save",
        (torch.autograd.Function,),
        {"forward": staticmethod(lambda ctx, x, t: ctx.save_for_backward(t) or x * t)},
    )
    with pytest.raises(InplaceError, match=r"save\.apply") as error, diagnose():
        save.apply(torch.ones(2, requires_grad=True), table)
    assert error.value.kind == "inference_tensor"


def test_other_errors_pass_untouched(extension):
    with pytest.raises(RuntimeError, match="must match the size") as error, diagnose():
        torch.ones(2) + torch.ones(3)
    assert error.type is RuntimeError and not issubclass(InplaceError, CheckpointError)


class Reuse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad.mul_(2)


UNSHARED = {
    "chain": lambda x: Reuse.apply(x).sin().sum().backward(),
    "root": lambda x: Reuse.apply(x.sum()).backward(),
    "given": lambda x: Reuse.apply(x).backward(torch.ones(4)),
    "view": lambda x: Reuse.apply(x).view(2, 2).sin().sum().backward(),
    "slices": lambda x: torch.cat([x.sin(), Reuse.apply(x)]).sin().sum().backward(),
    "other_branch_first": lambda x: (Reuse.apply(x * 1) + x.sin()).sin().sum().backward(),
}


@pytest.mark.parametrize("name", UNSHARED)
def test_backward_may_reuse_a_gradient_of_its_own(extension, name):
    leaves = [torch.arange(4.0, requires_grad=True) for _ in range(2)]
    diagnose(UNSHARED[name])(leaves[0])
    UNSHARED[name](leaves[1])
    torch.testing.assert_close(leaves[0].grad, leaves[1].grad)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_sound_checkpoints_are_no_fault(extension, reentrant, autocast):
    layer = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16), nn.RReLU(), nn.BatchNorm1d(3))
    x = torch.randn(5, 3, 8, requires_grad=True)
    with diagnose() as guard, warnings.catch_warnings():
        warnings.simplefilter("error")
        with torch.autocast("cpu", enabled=autocast):
            out = checkpoint(
                layer, checkpoint(layer, x, use_reentrant=reentrant), use_reentrant=reentrant
            )
        out.float().square().sum().backward()
    assert guard.faults == [] and x.grad.any()
