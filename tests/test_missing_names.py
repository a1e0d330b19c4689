"""A torch release may take away any private name. The ops survive, and other features say so."""

import json
import re
from pathlib import Path

import pytest

import safe_ops
from safe_ops._torch import needs

from .harness import ROOT, needs_posix, python

FOLDER = Path(safe_ops.__file__).parent / "_torch"
# A private attribute, or one that is looked up by a string.
PATTERN = r"(?:(?<=[\w)]\.)|(?<=\"))_[A-Za-z]\w*"
NAMES = sorted(
    {
        *(
            name
            for f in ("core", "private")
            for name in re.findall(PATTERN, (FOLDER / f"{f}.py").read_text())
        ),
        *(path.rpartition(".")[2] for paths in needs.NEEDS.values() for path in paths),
    }
)
NAMES = [name for name in NAMES if name not in ("_C", "_autograd", "_raw_saved_", "_saved_")]
# These are looked for in a way that allows for their absence, or belong to what a feature lists.
OPTIONAL = {"_aot_id", "_aot_autograd", "_functorch", "_is_exporting_flag", "_wrapped_node"}
OPTIONAL |= {"_raw_saved_", "_saved_", "_to_dlpack", "_forward_pre_hooks", "_global_", "_device"}
OPTIONAL |= {
    "_saved_train",
    "_saved_update",
    "_cache",
    "_CachingTorchDispatchMode",
    "_CachedTorchDispatchMode",
}
FOR_READERS = {"_engine_run_backward", "_version", "_storage_Use_Count", "_cdata"}
FOR_READERS |= {"_backward_hooks", "_forward_cls", "_post_accumulate_grad_hooks"}


def test_each_name_with_no_fallback_is_listed_as_a_need():
    listed = set(re.findall(r"\w+", (FOLDER / "needs.py").read_text()))
    used = set(re.findall(PATTERN, (FOLDER / "private.py").read_text()))
    assert used - listed - OPTIONAL == set()


@pytest.mark.parametrize("feature", needs.NEEDS)
def test_this_torch_has_every_need(feature):
    assert needs.require.__wrapped__(feature) is None


@pytest.mark.slow
@needs_posix
@pytest.mark.parametrize("backend", ["cpp", "torch"])
def test_each_name_can_go(backend):
    run = python("-m", "tests.without_name", *NAMES, cwd=ROOT, SAFE_OPS_BACKEND=backend)
    outcomes = dict(map(json.loads, run.stdout.splitlines()))
    assert list(outcomes) == NAMES and len(NAMES) > 70
    for name, errors in outcomes.items():
        # Without one of these, nothing can show that an overwritten output has no other reader.
        if name in FOR_READERS:
            errors = {key: text for key, text in errors.items() if "stock's check" not in text}
        assert not {"the ops", "the Safe modules", "in place"} & set(errors), (name, errors)
        for feature, error in errors.items():
            wanted = (
                rf"RuntimeError: safe_ops\.{re.escape(feature)} cannot run on torch 2\S+, which"
            )
            cause = rf"lacks .*{name}_gone" + "|does not call" * (name == "_engine_run_backward")
            assert re.match(rf"{wanted} ({cause})", error), (name, feature, error)
    assert set(outcomes["_increment_version"]) == {
        "protect()",
        "diagnose()",
        "recompute()",
        "memory_report()",
    }
