"""torch's private names: all in one module, and each still doing what that module expects."""

import ast
import inspect
import json
import re
import sys
import traceback
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from safe_ops import _torch as internals
from safe_ops._autograd import graph, slots

from .harness import ROOT, EmptyMode, needs_posix, python

FOLDER = Path(internals.__file__).parent
TREE = ast.parse("".join((FOLDER / name).read_text() for name in ("core.py", "private.py")))


def callers_of(function):
    """The tests of this file that call it, and need no fixture but monkeypatch."""
    return [
        test
        for name, test in globals().items()
        if name.startswith("test_")
        and set(inspect.signature(test).parameters) <= {"monkeypatch"}
        and re.search(rf"internals\.(\w+\.)?{function}\b", inspect.getsource(test))
    ]


def is_missed_when_it_does_nothing(function):
    for module in (internals, internals.core, internals.private):
        if hasattr(module, function):
            setattr(module, function, lambda *_, **__: None)
    for test in callers_of(function):
        try:
            test(*(pytest.MonkeyPatch() for _ in inspect.signature(test).parameters))
        except (Exception, pytest.fail.Exception):
            return True
    return False


@pytest.mark.slow
@needs_posix
def test_every_function_has_a_test_that_fails_without_it():
    defined = [node.name for node in TREE.body if isinstance(node, ast.FunctionDef)]
    code = """
        import sys
        from tests import forking, test_torch_internals as tests
        forking.print_from_children(sys.argv[1:], tests.is_missed_when_it_does_nothing)
    """
    # Nothing of this name is replaced, so the tests that it finds show that a child can pass.
    control = "HookStack._fields"
    lines = python(control, *defined, code=code, cwd=ROOT).stdout.splitlines()
    assert callers_of(control) and len(lines) == 1 + len(defined)
    assert [name for name, is_missed in map(json.loads, lines) if not is_missed] == [control]


def within(context, probe):
    """The probe's answer outside the context and inside it."""
    outside = probe()
    with context:
        return outside, probe()


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


def test_probes_of_transforms_and_tracers():
    x, seen = torch.ones(2), []

    def probe(t):
        with internals.outside_transforms():
            seen.append(torch.ones(1).tolist())
        seen.extend([internals.is_transforming(), internals.is_wrapper(t)])
        return t.sum()

    probe(x), torch.func.grad(probe)(x)
    assert seen == [[1], False, False, [1], True, True]
    assert within(forward_ad.dual_level(), internals.in_dual_level) == (False, True)
    assert within(FakeTensorMode(), internals.in_tracing_mode) == (False, True)
    assert within(Recorder(), internals.in_tracing_mode) == (False, False)
    assert within(Recorder(), internals.in_dispatch_mode) == (False, True)
    assert internals.has_python_dispatch(FakeTensorMode().from_tensor(x))
    assert not internals.has_python_dispatch(x)


def test_dispatch_modes_are_hidden_from():
    x = torch.ones(2)
    with Recorder() as mode:
        with internals.outside_dispatch_modes(x):
            x.sin()
        x.cos()
    assert mode.seen == [torch.ops.aten.cos.default]


def test_versions_and_schemas():
    x, op = torch.ones(2), torch.ops.aten._foreach_add_.Scalar
    internals.version_bumper()([x])
    assert internals.version_of(x) == 1
    assert list(internals.arguments_of(op)) == [("self", True), ("scalar", False)]
    ops = torch.ops.aten.sin.default, torch.ops.aten.t.default, torch.ops.aten.equal.default
    assert list(map(internals.returns_new_tensor, ops)) == [True, False, False]


def test_views_and_storages():
    x = torch.ones(4, requires_grad=True) * 1
    view = x[1:][1:]
    assert internals.base_of(view) is x and internals.base_of(x) is x
    assert internals.storage_id(view) == internals.storage_id(x) != internals.storage_id(x * 1)
    assert [internals.is_restricted_view(t) for t in (view, x.chunk(2)[0])] == [False, True]
    for check in (internals.assert_on_device, internals.core._assert_on_host):
        check(torch.tensor(True), "quiet")
        with pytest.raises((RuntimeError, IndexError), match="loud"):
            check(torch.tensor(False), "loud")
    assert {"numpy", "data_ptr", "_to_dlpack"} <= {m.__name__ for m in internals.pointer_methods()}


def test_slots_of_a_node():
    x = torch.ones(2, 2, requires_grad=True)
    y = x.exp()
    assert internals.slot_names(type(y.grad_fn)) == {"result"}
    assert slots.of(y.grad_fn, "result")[0].data.tolist() == y.tolist()
    assert internals.raw_slots(y.grad_fn, "result").register_hooks
    internals.unpack_slots(y.grad_fn, "result")
    y.detach().neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        internals.unpack_slots(y.grad_fn, "result")
    for training in (False, True):
        node = torch.batch_norm(
            x, None, None, *torch.ones(2, 2), training, 0.1, 1e-5, False
        ).grad_fn
        assert type(node) is internals.node_type("NativeBatchNormBackward0")
        assert internals.is_in_training(node) == training and internals.inner_node(node) is node
    inner = internals.inner_node(internals.base_of(x.clone()[0].exp_()).grad_fn)
    assert inner.name() == "ExpBackward0" if inner else torch.__version__ < (2, 14)


def test_what_a_backward_knows_of_itself():
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            internals.after_backward(lambda: seen.append("end"))
            codes = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
            seen.extend([internals.running_node(), internals.engine_call_code() in codes])
            numbers.append(internals.running_backward())
            return grad

    numbers, first = [], internals.next_sequence_number()
    y = Probe.apply(torch.ones((), requires_grad=True))
    y.backward(), y.backward()
    assert seen == [y.grad_fn, True, "end"] * 2 and internals.running_backward() == -1
    assert numbers[1] == numbers[0] + 1
    assert internals.sequence_number(y.grad_fn) == first == internals.next_sequence_number() - 1
    assert internals.function_of(y.grad_fn) is Probe and internals.is_function_node(y.grad_fn)
    assert not internals.is_function_node(y.exp().grad_fn)


def test_hook_stack_is_reached_through_the_names_that_are_routed():
    calls, pair = [], (torch.clone, torch.detach)
    with torch.autograd.graph.saved_tensors_hooks(*pair):
        assert internals.top_hooks() == pair
        assert internals.active_unpack_hook() is pair[1]
    assert internals.top_hooks() is None
    disabled = torch.autograd.graph.disable_saved_tensors_hooks
    assert within(disabled("no"), internals.hooks_are_allowed) == (True, False)
    names = internals.HookStack._fields
    internals.route_hook_stack(
        internals.HookStack(*(lambda *_, n=n: calls.append(n) for n in names))
    )
    try:
        with torch.autograd.graph.save_on_cpu(), disabled("no"):
            assert internals.top_hooks() is None
    finally:
        internals.route_hook_stack()
    assert calls == ["push", "disable", "enable", "pop"]


def test_checkpoint_saves_its_inputs_from_code_that_is_known():
    callers = []

    def pack(tensor):
        callers.append(internals.may_start_recomputation(sys._getframe(1).f_code))

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: None):
        x = torch.ones(2, requires_grad=True)
        x.sin(), checkpoint(torch.neg, x, use_reentrant=True)
    assert callers == [False, True]


def test_custom_op_moves_versions_through_the_name_that_is_routed(monkeypatch):
    module, bumped, x = torch._library.custom_ops, [], torch.ones(2)
    monkeypatch.setattr(module, "increment_version", module.increment_version)
    internals.route_custom_op_bumps(bumped.append)
    define = torch.library.custom_op
    define("internals::op", lambda x: None, mutates_args=["x"], schema="(Tensor(a!)[] x) -> ()")(
        [x]
    )
    assert [t is x for t in bumped] == [True] and internals.version_of(x) == 0


def test_override_reaches_stock():
    op, x = torch.ops.aten.sinh.default, torch.zeros(1, requires_grad=True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(
            op,
            lambda keys, t: internals.redispatch_to_stock(op, keys, t) * 3,
            "AutogradCPU",
            with_keyset=True,
        )
        assert torch.autograd.grad(x.sinh(), x)[0] == 3
        op._get_dispatch(torch.DispatchKey.AutogradCPU)
    internals.forget_dispatch(op)
    assert not op._dispatch_cache


def test_watched_version_holds_no_memory():
    x = torch.ones(2)
    moved, read = internals.watch_version(x), internals.version_reader(x)
    assert not moved() and internals.tensors_on(x.untyped_storage()) == 1
    x[0] = 2
    assert moved() and read() == 1


def test_weak_storage_holds_no_memory_but_what_it_gives_does():
    x = torch.ones(2, dtype=torch.uint8)
    weak = internals.weak_storage(x)
    storage = weak()
    del x
    assert storage.tolist() == [1, 1] and weak() is storage
    del storage
    assert weak() is None


def test_cached_parametrizations():
    layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))
    with torch.nn.utils.parametrize.cached():
        assert [id(layer.weight)] == list(map(id, internals.cached_parametrizations()))
    assert internals.cached_parametrizations() == []


def test_tables_of_a_module():
    inner, calls = torch.nn.BatchNorm1d(2), []
    outer = torch.nn.Sequential(inner)
    parameters, buffers = internals.state_tables(inner)
    assert parameters["weight"] is inner.weight and buffers["running_var"] is inner.running_var
    internals.set_children_table(outer, {**internals.children_table(outer), "1": inner})
    assert list(outer) == [inner, inner]

    def hook(*_):
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        call = next(frame for frame in frames if frame.f_code is internals.module_call_code())
        calls.append(call.f_locals["args"][0].shape)

    inner.register_forward_hook(hook)
    inner(torch.ones(3, 2))
    internals.drop_forward_hooks(inner)
    inner(torch.ones(4, 2))
    assert calls == [(3, 2)]


@pytest.mark.slow
def test_compiler_is_kept_out_reset_and_recognised():
    def plain(x):
        return x + torch.compiler.is_dynamo_compiling()

    @internals.never_compiled
    def callback(x):
        return plain(x)

    x, graphs, seen = torch.zeros(()), [], []
    compiled = torch.compile(plain, backend=lambda graph, _: graphs.append(graph) or graph)
    assert [compiled(x), compiled(x), len(graphs)] == [1, 1, 1]
    internals.forget_compiled_code()
    assert [compiled(x), len(graphs)] == [1, 2]
    with internals.running_eagerly():
        assert compiled(x) == 0
    assert torch.compile(callback, backend="eager")(x) == 0

    def backend(graph, inputs):
        def run(*arguments):
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            runner = internals.compiled_graph_globals()
            seen[:] = any(frame.f_globals is runner for frame in frames), internals.version_of(y)
            return graph(*arguments)

        return torch._functorch.aot_autograd.make_boxed_func(run)

    from torch._dynamo.backends.common import aot_autograd

    y = torch.ones(2)
    torch.compile(
        lambda t: t.mul_(2),
        backend=aot_autograd(fw_compiler=backend, keep_inference_input_mutations=True),
    )(y)
    assert seen == [True, 1]

    class Exported(torch.nn.Module):
        def forward(self, t):
            return t + internals.is_exporting()

    assert torch.export.export(Exported(), (y,)).module()(y).tolist() == [3, 3]
    assert not internals.is_exporting()


def test_no_other_module_uses_a_private_name_of_torch():
    for path in set(FOLDER.parent.rglob("*.py")) - set(FOLDER.iterdir()):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and re.match(r"_[^_]", node.attr):
                assert ast.unparse(node.value) in (
                    "self",
                    "sys",
                    "super()",
                    "module.__spec__",
                    "options",
                ), f"{path}:{node.lineno}"
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not re.search(r"torch[\w.]*\._", ast.unparse(node)), f"{path}:{node.lineno}"


def test_who_holds_a_tensor():
    x = torch.ones(4)
    alone = internals.tensors_on(x.untyped_storage()), internals.holders_of(x)
    view = x[1:]
    assert (*alone, internals.tensors_on(view.untyped_storage()), internals.holders_of(x)) == (
        1,
        1,
        2,
        2,
    )
    assert internals.address_of(x) == x.data_ptr()


def test_probes_of_the_profiler_and_of_a_compiled_node():
    assert within(torch.autograd.profiler.profile(), internals.is_profiling) == (False, True)
    x = torch.ones(2, requires_grad=True)
    outs = (
        torch.compile(lambda t: t.exp(), backend="aot_eager")(x),
        checkpoint(torch.exp, x, use_reentrant=True),
    )
    assert [internals.is_compiled_node(out.grad_fn) for out in outs] == [True, False]


def test_leaves_of_nested_containers():
    assert internals.leaves_of({"a": (1, [2]), "b": torch.ones(2).max(0)})[:3] == [1, 2, 1]


def test_values_of_each_layout():
    x = torch.eye(2)
    assert internals.values_of(x) is x
    for sparse in (x.to_sparse(), x.to_sparse_csr()):
        internals.values_of(sparse).mul_(2)
        assert sparse.to_dense().trace() == 4


def test_bans_versions_and_freed_nodes():
    y = torch.ones(2, requires_grad=True).exp()
    view = y[:]
    for allowed in (False, True):
        internals.allow_writes(view, allowed)
        assert internals.is_restricted_view(view) != allowed
    assert not slots.was_freed(y.grad_fn)
    y.sum().backward()
    assert slots.was_freed(y.grad_fn)
    with internals.keeping_version(y):
        y.detach().zero_()
    assert internals.version_of(y) == 0


def test_what_is_seen_of_functions_and_of_the_call_of_backward(monkeypatch):
    seen, layer = [], torch.nn.Tanh()
    monkeypatch.setattr(torch.autograd.function.BackwardCFunction, "__init__", None, raising=False)
    internals.on_new_context(lambda ctx: seen.append(ctx))

    def hook(*_):
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        call = next(f for f in frames if f.f_code is internals.engine_call_code())
        seen.append(internals.backward_gradients(call))
        assert internals.backward_roots(call)[0] is out

    layer.register_full_backward_hook(hook)
    out = layer(checkpoint(torch.exp, torch.ones(2, requires_grad=True), use_reentrant=True))
    out.backward(grad := torch.ones(2))
    classes = list(map(internals.function_of, seen[:3]))
    assert list(map(internals.is_checkpoint_function, classes)) == [True, False, False]
    assert list(map(internals.is_hook_function, classes)) == [False, True, True]
    assert internals.backward_entries(seen[0])[0] == "apply"
    assert len(seen[3]) == 1 and seen[3][0] is grad
    with layer.register_forward_hook(print):
        assert internals.has_forward_hooks(layer, or_global=False)
    assert not internals.has_global_module_hooks()
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert internals.has_global_module_hooks()
        assert [internals.has_forward_hooks(layer, or_global=g) for g in (False, True)] == [
            False,
            True,
        ]


def test_stack_of_function_modes():
    found = []
    torch.set_default_device("cpu")
    with torch.overrides.BaseTorchFunctionMode(), torch.device("meta"):
        internals.insert_function_mode(mode := torch.overrides.BaseTorchFunctionMode())
        internals.change_function_modes(lambda modes: found.append(modes.index(mode)))
        internals.remove_function_mode(mode)
        internals.change_function_modes(lambda modes: found.append(mode in modes))
        assert within(internals.without_torch_function(), lambda: torch.ones(1).is_meta) == (
            True,
            False,
        )
    torch.set_default_device(None)
    assert found == [1, False]


def test_function_modes_are_whole_after_an_interrupt(monkeypatch):
    push, found = torch._C._push_on_torch_function_stack, []

    def interrupted(mode):
        monkeypatch.undo()
        push(mode)
        raise KeyboardInterrupt

    modes = [torch.overrides.BaseTorchFunctionMode() for _ in range(2)]
    internals.private._set_function_modes(modes)
    try:
        monkeypatch.setattr(torch._C, "_push_on_torch_function_stack", interrupted)
        with pytest.raises(KeyboardInterrupt):
            internals.change_function_modes(list.reverse)
        internals.change_function_modes(found.extend)
    finally:
        internals.private._set_function_modes([])
    assert found == modes[::-1]


def test_what_fuse_asks_about_a_module_call():
    class Looking(torch.nn.BatchNorm1d):
        def forward(self):
            return sys._getframe(2).f_code

    layer = Looking(2)
    assert layer() is internals.outer_module_call_code()
    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        assert internals.is_plain_call(layer)
        with getattr(layer, f"register_{kind}_hook")(print):
            assert not internals.is_plain_call(layer)
    layer.compile()
    assert not internals.is_plain_call(layer)


def test_only_foreign_modes_are_counted():
    probe = internals.count_modes
    assert within(torch.overrides.BaseTorchFunctionMode(), probe) == ((0, 0), (1, 0))
    assert within(EmptyMode(), probe) == ((0, 0), (0, 1))
    selective = torch.utils.checkpoint.create_selective_checkpoint_contexts([])
    for passive in (torch.device("cpu"), internals.PassiveMode(), *selective):
        assert within(passive, probe) == ((0, 0), (0, 0))


def test_what_the_chunked_loss_asks():
    x, seen = torch.randn(3, 4, requires_grad=True), []
    out = x.log_softmax(1)
    out.register_hook(lambda _: seen.append(internals.backward_keeps_graph()))
    for retains in (True, False):
        (grad,) = torch.autograd.grad(out, x, x.detach(), retain_graph=retains)
    assert seen == [True, False] and internals.backward_keeps_graph()
    assert torch.equal(internals.log_softmax_backward(x, out), grad)


def test_inputs_of_the_running_backward():
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append(internals.backward_inputs(graph.engine_call())))
    torch.autograd.grad(x * 2, x)
    (x * 2).backward()
    assert seen == [(x,), ()]


def test_hook_tables_show_both_kinds_of_hook():
    leaf = torch.ones(2, requires_grad=True)
    assert internals.hook_tables_of(leaf) == [{}, {}]
    leaf.register_hook(abs), leaf.register_post_accumulate_grad_hook(print)
    assert [len(table) for table in internals.hook_tables_of(leaf)] == [1, 1]


def test_number_is_added_to_each_tensor():
    counts = [torch.tensor(1), torch.tensor(5)]
    internals.add_to_each(counts, 2)
    assert counts == [3, 7]


def test_fake_tensor_is_told_from_a_real_one():
    with FakeTensorMode():
        fake = torch.ones(2)
    assert internals.is_fake(fake) and not internals.is_fake(torch.ones(2))


def test_only_a_higher_order_op_skips_the_frame():
    internals.skip_frame_for(torch.relu)
    with pytest.raises(torch._dynamo.exc.SkipFrame):
        internals.skip_frame_for(torch.ops.higher_order.cond)
