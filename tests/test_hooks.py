"""Every hook into torch is in one table, and is probed before a feature trusts it."""

import ast
import json
import re
from pathlib import Path

import pytest

import safe_ops
from safe_ops._torch import hooks

from .harness import BACKENDS, HAS_NATIVE_ENGINE, ROOT, forked, needs_posix, python

PACKAGE = Path(safe_ops.__file__).parent
TABLE = {name: hook for name, hook in vars(hooks).items() if isinstance(hook, hooks.Hook)}
NATIVE = [
    "WRITE_LISTENER",
    "STORAGE_CALLBACK",
    "POINTER_METHODS",
    "STORAGE_ALLOCATOR",
    "REBINDING",
    "OP_OBSERVER",
    "CUSTOM_OP_VERSIONS",
    "BACKWARD_OBSERVER",
    "CHEAP_OP_LISTENER",
    "STORAGE_RESIZE",
]
GUARDS = {"protect", "diagnose"}
BLOCKS = {*GUARDS, "recompute"}
# The features that must refuse to start without each of the other hooks. The rest must still work.
USERS = {
    **dict.fromkeys(["LAYER_ATTRIBUTES", "HOOK_BLOCKS", "PATCHED_OPS"], frozenset({"patch"})),
    **dict.fromkeys(["TENSOR_HOOKS", "FUNCTION_CONTEXTS", "FUNCTION_METHODS"], GUARDS),
    **dict.fromkeys(
        ["SAVED_TENSOR_HOOKS", "HOOK_STACK_FUNCTIONS", "SAVED_TENSORS_PROPERTY"], BLOCKS
    ),
    **dict.fromkeys(["SAVE_FOR_BACKWARD"], BLOCKS),
    **dict.fromkeys(["SPLIT_OPS", "BACKWARD_HOOK_SETUP"], frozenset({"protect"})),
    "BACKWARD_CALLS": {"patch", *GUARDS},
    "FUNCTION_MODE": {"diagnose"},
}


def outcomes(names, backend):
    run = python("-m", "tests.without_hook", *names, cwd=ROOT, SAFE_OPS_BACKEND=backend)
    return dict(map(json.loads, run.stdout.splitlines()))


@pytest.mark.slow
@needs_posix
def test_native_hook_that_is_never_called_gives_the_plain_engine_and_one_warning():
    names = [name for name in NATIVE if TABLE[name].applies and HAS_NATIVE_ENGINE]
    found = outcomes(names, None)
    assert list(found) == names
    for name, by_feature in found.items():
        texts = [text for listed in by_feature.values() for text in listed]
        assert texts and all(len(listed) <= 1 for listed in by_feature.values()), name
        for feature, listed in by_feature.items():
            words = "all that stock PyTorch keeps" if feature == "recompute" else "plain engine"
            assert all(words in text and TABLE[name].target in text for text in listed)


@pytest.mark.slow
@needs_posix
@pytest.mark.parametrize("backend", [None, "torch"])
def test_any_other_hook_that_is_never_called_stops_its_feature(backend):
    names = [name for name in TABLE if name not in NATIVE]
    names = [name for name in names if TABLE[name].probe]  # No result rests on the others.
    found = outcomes(names, backend)
    assert list(found) == names and len(names) >= 13
    for name, by_feature in found.items():
        # It stands on no hook where it cannot run, and says so instead of refusing.
        warned = by_feature.pop("recompute")
        if not backend and HAS_NATIVE_ENGINE:
            assert len(warned) == ("recompute" in USERS[name]), name
            assert all(TABLE[name].target in text for text in warned)
        texts = [text for listed in by_feature.values() for text in listed]
        refused = {feature for feature, listed in by_feature.items() if listed}
        assert refused == USERS[name] - {"recompute"}, name
        for text in texts:
            assert re.match(r"RuntimeError: safe_ops\.\w+\(\) cannot run on torch", text), text
            assert TABLE[name].target in text


@pytest.mark.parametrize("backend", sorted({BACKENDS[0], "torch"}))
def test_first_use_passes_in_any_state_and_starts_nothing(backend):
    code = """
        import sys, warnings, torch, safe_ops
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*recompute.* because it needs")
        seen, state = [], torch.get_rng_state()
        torch.nn.modules.module.register_module_forward_hook(lambda *args: seen.append(args))
        torch.set_default_dtype(torch.float64)
        hooks = torch.autograd.graph.saved_tensors_hooks(seen.append, seen.append)
        with torch.no_grad(), torch.autocast("cpu"), hooks, torch.device("meta"):
            for feature in ("diagnose", "recompute", "protect", "patch"):
                with getattr(safe_ops, feature)():
                    pass
        assert not seen and torch.equal(state, torch.get_rng_state())
        assert "torch._dynamo" not in sys.modules
        leaf = torch.ones((), requires_grad=True)
        leaf.register_hook(lambda _: print(torch._C._current_graph_task_id()))
        leaf.backward()
    """
    assert forked(code=code, SAFE_OPS_BACKEND=backend).stdout == "0\n"  # The first backward.


def test_only_the_table_changes_torch():
    """Nowhere else is a name of torch's assigned, or a kernel put on a stock op."""
    for path in set(PACKAGE.rglob("*.py")) - set((PACKAGE / "_torch").iterdir()):
        tree = ast.parse(path.read_text("utf-8"))
        imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        torchs = {"torch", "cls", "stock", "base"}
        torchs |= {
            a.asname or a.name for i in imports if "torch" in (i.module or "") for a in i.names
        }
        for node in ast.walk(tree):
            changed = ""
            if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
                changed = ast.unparse(node)
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "delattr"):
                changed = ast.unparse(node.args[0])
            if changed != "cls.__setstate__":  # That is on a class of our own.
                assert changed.partition(".")[0] not in torchs, f"{path}:{node.lineno}"
            assert not ast.unparse(node).startswith("torch.library.Library('aten'"), path


@pytest.mark.parametrize("cause", ["extension", "torch"])
def test_recompute_that_cannot_run_warns_once_and_keeps_what_stock_keeps(cause):
    code = """
        import sys, warnings, torch, safe_ops
        from safe_ops._saved import native
        native.IS_SUPPORTED = sys.argv[1] == "extension"
        warnings.simplefilter("always")
        for _ in range(2):
            with safe_ops.recompute():
                out = (kept := torch.ones(4096, requires_grad=True).sin()).sin()
            assert out.grad_fn._saved_self.data_ptr() == kept.data_ptr()
    """
    warned = forked(cause, code=code, SAFE_OPS_BACKEND="torch").stderr
    assert warned.count("will keep all that stock PyTorch keeps") == 1
    assert ("C++ extension" if cause == "extension" else "torch 2.11 or later") in warned
