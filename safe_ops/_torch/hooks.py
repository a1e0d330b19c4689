"""Every hook that this package puts into torch. No other module changes a name or an op of torch's.

A release of torch can stop calling a hook and give no sign of it. So each hook has a probe, and a
feature runs the probes of its hooks when it first starts. The feature passes down the function
that a hook is to call. Where a hook is in C++, it passes the extension module that has it.

A hook is installed when its feature first starts. Most then stay, and are idle outside a block.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.hooks import BackwardHook

from . import private, probes
from .core import never_compiled
from .names import MISSING, is_older_than

HAS_STORAGE_CALLBACK = not is_older_than("2.13")  # That release brought set_materializer.


@dataclasses.dataclass(eq=False)
class Hook:
    target: str
    reason: str
    install: Callable[..., Any]
    probe: Callable[[probes.Trial], bool] | None  # None if only memory is lost without it.
    applies: bool = True  # To this release of torch.


def failing(hooks: Iterable[Hook], trial: probes.Trial) -> list[str]:
    """The targets of those hooks whose probes do not pass, each with its error if it had one."""
    failures = []
    for hook in hooks:
        try:
            if hook.applies and hook.probe and not hook.probe(trial):
                failures.append(hook.target)
        except Exception as error:
            failures.append(f"{hook.target} ({type(error).__name__}: {error})")
    return failures


def refusal(feature: str, failures: str) -> RuntimeError:
    return RuntimeError(
        f"safe_ops.{feature}() cannot run on torch {torch.__version__}, which does not call its "
        f"hook on {failures}. Upgrade safe_ops, or use a torch that its README lists."
    )


def _wrap_method(cls: Any, name: str, around: Callable[..., Any]) -> None:
    """around is given the method that it replaces, and then that method's arguments."""
    method = getattr(cls, name)

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        return around(method, self, *args, **kwargs)

    setattr(cls, name, never_compiled(wrapper))


_library = functools.cache(lambda: torch.library.Library("aten", "IMPL"))
_overridden: dict[str, Any] = {}


def _override(
    op: str, kernel: Callable[..., Any], register_natively: Callable[[], Any] | None
) -> Any:
    """Put a kernel above stock's autograd kernel, once. The extension's is used if it is given.

    No kernel is ever taken out, since another thread may be calling it.
    """
    if op not in _overridden:
        name, _, overload = op.partition(".")
        operator = getattr(getattr(torch.ops.aten, name), overload or "default")

        def with_stock(keys: Any, *args: Any, **kwargs: Any) -> Any:
            stock = functools.partial(private.redispatch_to_stock, operator, keys, *args, **kwargs)
            return kernel(stock, *args, **kwargs)

        for key in () if register_natively else ("AutogradCPU", "AutogradCUDA"):
            _library().impl(operator, never_compiled(with_stock), key, with_keyset=True)
        _overridden[op] = register_natively and register_natively()
        private.forget_dispatch(operator)
    return _overridden[op]


def _override_for_large(
    op: str, kernel: Callable[..., Any], extension: Any, fewest_bytes: dict[str, int]
) -> None:
    """The kernel gives None to decline. The extension calls it for no tensor that is smaller."""
    sizes = fewest_bytes["cpu"], fewest_bytes["cuda"]
    _override(op, kernel, lambda: extension.override_for_large(op, never_compiled(kernel), *sizes))


def _set_or_delete(cls: type, name: str, value: Any = MISSING) -> None:
    if value is MISSING:
        delattr(cls, name)
    else:
        setattr(cls, name, value)


def _switch_on(name: str) -> Callable[[Any], None]:
    return lambda extension: extension.install(name)


def _follow_hook_blocks(enter: Callable[..., None], leave: Callable[..., None]) -> None:
    _wrap_method(saved_tensors_hooks, "__enter__", enter)
    _wrap_method(saved_tensors_hooks, "__exit__", leave)


def _follow_tensor_hooks(register: Callable[..., Any]) -> None:
    for name in ("register_hook", "register_post_accumulate_grad_hook"):
        _wrap_method(Tensor, name, register)


def _follow_backwards(around: Callable[..., Any]) -> None:
    """With no such function, an op refuses the backward of a tensor that is overwritten."""
    if hasattr(torch.autograd, "_engine_run_backward"):
        _wrap_method(torch.autograd, "_engine_run_backward", around)


@functools.cache
def _wrap_backward_hooks(inputs: Callable[..., Any], outputs: Callable[..., Any]) -> None:
    _wrap_method(BackwardHook, "setup_input_hook", inputs)
    _wrap_method(BackwardHook, "setup_output_hook", outputs)


def _wrap_saved_tensors(cls: type, around: Callable[..., Any]) -> None:
    if "saved_tensors" not in vars(cls):
        stock = cls.saved_tensors.__get__  # type: ignore[attr-defined]
        cls.saved_tensors = property(functools.partial(never_compiled(around), stock))  # type: ignore[attr-defined]


@functools.cache
def _hear_resizes(first: Callable[[Any], None]) -> None:
    def around(resize: Callable[..., Any], storage: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(RuntimeError):  # It may have no memory of its own.
            first(storage)
        return resize(storage, *args, **kwargs)

    _wrap_method(torch.UntypedStorage, "resize_", around)


@functools.cache
def _intercept_pointer_methods(extension: Any) -> None:
    for method in private.pointer_methods():
        extension.intercept(method, False)
    extension.intercept(private.version_bumper(), True)


def _override_splits(
    finish: Callable[[Tensor, list[Tensor]], list[Tensor]], override_natively: Any
) -> None:
    for op in ("split.Tensor", "split_with_sizes", "unbind.int"):
        natively = override_natively and functools.partial(override_natively, op, finish)
        _override(op, lambda stock, whole, *_: finish(whole, stock()), natively)


# The ops, the modules and the patch

LAYER_ATTRIBUTES = Hook(
    "`forward` and `__repr__` of layer classes",
    "A safe layer keeps its stock type, and Dynamo does not see the patch's kernels.",
    _set_or_delete,
    probes.class_forward_is_called,
)
HOOK_BLOCKS = Hook(
    "`saved_tensors_hooks.__enter__` and `__exit__`",
    "Autograd checks no version inside such a block, and a checkpoint must keep its patch.",
    _follow_hook_blocks,
    probes.unpack_hook_keeps_the_patch,
)
TENSOR_HOOKS = Hook(
    "`Tensor.register_hook` and `register_post_accumulate_grad_hook`",
    "A hook can read a tensor that autograd does not check.",
    _follow_tensor_hooks,
    probes.tensor_hook_is_observed,
)
BACKWARD_CALLS = Hook(
    "the function through which `backward()` and `grad()` start the engine",
    "Only then is it known who holds an overwritten tensor, and which hooks will run.",
    _follow_backwards,
    probes.backward_is_followed,
)
PATCHED_OPS = Hook(
    "the autograd kernels of the ops that `patch()` names, and of `fuse()`'s activations",
    "The dispatcher sees every spelling of an op.",
    _override,
    probes.relu_is_patched,
)

# Both engines

SAVED_TENSOR_HOOKS = Hook(
    "the stack of saved-tensor hooks",
    "They see each tensor that autograd saves.",
    private.push_hooks,
    probes.op_is_cured,
)
HOOK_STACK_FUNCTIONS = Hook(
    "the functions that push, pop, read and disable saved-tensor hooks",
    "Only the innermost hooks run, so ours are combined with any others.",
    private.route_hook_stack,
    probes.other_hooks_are_joined,
)
SAVE_FOR_BACKWARD = Hook(
    "`ctx.save_for_backward`",
    "Under hooks, `ctx.saved_tensors` would lose the identity of a parameter.",
    functools.cache(lambda around: _wrap_method(FunctionCtx, "save_for_backward", around)),
    probes.saved_parameter_is_itself,
)
SAVED_TENSORS_PROPERTY = Hook(
    "`ctx.saved_tensors` of custom Functions",
    "It gives that identity back.",
    _wrap_saved_tensors,
    probes.saved_parameter_is_itself,
)
FUNCTION_CONTEXTS = Hook(
    "`__init__` of a custom Function's `ctx`",
    "`apply` is often bound at import, but every call makes a ctx.",
    private.on_new_context,
    probes.ctx_attribute_is_cured,
)
FUNCTION_METHODS = Hook(
    "`forward` and `setup_context` of custom Functions",
    "A guard must see a Function's inputs, its outputs and what its ctx keeps.",
    _set_or_delete,
    probes.ctx_attribute_is_cured,
)
SPLIT_OPS = Hook(
    "the autograd kernels of `split` and `unbind`",
    "Each piece needs a node of its own before it may be written.",
    _override_splits,
    probes.piece_may_be_written,
)
BACKWARD_HOOK_SETUP = Hook(
    "the set-up of a module's backward hooks",
    "Stock hands on views that may not be written.",
    _wrap_backward_hooks,
    probes.hooked_output_may_be_written,
)
FUNCTION_MODE = Hook(
    "the stack of function modes",
    "It sees calls that stock refuses, a checkpoint's results, and a frozen layer's real weight.",
    private.insert_function_mode,
    probes.stocks_error_is_explained,
)
LOSS_OPS = Hook(
    "the autograd kernels of `cross_entropy`, `kl_div`, `logsumexp` and `gather`",
    "Inside `recompute()` they make and keep fewer large tensors.",
    _override_for_large,
    None,
)
SOFTMAX_OPS = Hook(
    "`BackendSelect` of `softmax`, `log_softmax` and their backwards",
    "Inside `recompute()` they write over a tensor that nothing else can see.",
    lambda extension: extension.hear_softmax(),
    None,
)
CPU_ALLOCATOR = Hook(
    "the allocator of CPU tensors, on glibc",
    "glibc seldom reuses an aligned block, so the process would not get freed memory back.",
    lambda extension: extension.allocate_without_slivers(),
    None,
)

# The native engine

WRITE_LISTENER = Hook(
    "`BackendSelect` of each op that writes an argument",
    "It runs below autograd and every mode, just before the write, on any thread.",
    _switch_on("write_listener"),
    probes.declared_write_is_cured,
)
STORAGE_CALLBACK = Hook(
    "the materializer of a storage that is saved",
    "It hears of a writable pointer that no schema declares.",
    _switch_on("storage_callback"),
    probes.pointer_write_is_cured,
    applies=HAS_STORAGE_CALLBACK,
)
POINTER_METHODS = Hook(
    "`numpy()`, `data_ptr()` and their like, before torch 2.13",
    "A storage cannot report a pointer there.",
    _intercept_pointer_methods,
    probes.pointer_write_is_cured,
    applies=not HAS_STORAGE_CALLBACK,
)
STORAGE_ALLOCATOR = Hook(
    "the allocator of a storage that is saved",
    "A resize or a refill runs no op, and can clear the materializer.",
    _switch_on("allocator"),
    probes.new_memory_is_followed,
)
REBINDING = Hook(
    "the type check behind `tensor.data = other`",
    "That assignment runs no other op.",
    _switch_on("rebinding"),
    probes.rebound_read_is_refused,
)
CUSTOM_OP_VERSIONS = Hook(
    "the function with which `torch.library.custom_op` moves versions",
    "It moves them before the op writes, which would pass for a write that was not heard.",
    functools.cache(private.route_custom_op_bumps),
    probes.custom_op_is_cured,
)
OP_OBSERVER = Hook(
    "a `RecordFunction` observer of ops",
    "It sees what a recomputation reads.",
    _switch_on("op_observer"),
    probes.stale_read_in_a_hook_is_refused,
)
BACKWARD_OBSERVER = Hook(
    "a `RecordFunction` observer of backward nodes",
    "It finds the custom Functions whose reads must be seen.",
    _switch_on("backward_observer"),
    probes.stale_read_in_a_function_is_refused,
)
CHEAP_OP_LISTENER = Hook(
    "`BackendSelect` of each op that is cheap to run again",
    "It records how each result was made.",
    lambda extension, replays, limits: extension.hear_cheap_ops(replays, limits),
    probes.result_is_rebuilt,
)
STORAGE_RESIZE = Hook(
    "`UntypedStorage.resize_`",
    "Sharded training frees a weight that a result is to be rebuilt from.",
    _hear_resizes,
    probes.freed_source_is_kept,
)
