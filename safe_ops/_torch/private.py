"""The private names of torch's that have no fallback. needs.py says which feature needs which.

None of them is needed in order to import this module.
"""

import sys
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .core import has_python_dispatch, in_dispatch_mode, never_compiled
from .names import find

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

# Dispatch modes


def outside_dispatch_modes(tensor: Tensor | None = None) -> AbstractContextManager[None]:
    """Hide work on this tensor from modes. Only a subclass needs the way that Ctrl-C can break."""
    if tensor is not None and in_dispatch_mode() and has_python_dispatch(tensor):
        return torch.utils._python_dispatch._disable_current_modes()
    return torch._C._DisableTorchDispatch() if in_dispatch_mode() else nullcontext()


# Tensors and nodes


def values_of(tensor: Tensor) -> Tensor:
    """The strided tensor that holds a sparse one's values, or else the tensor itself."""
    if tensor.is_sparse:
        return tensor.detach()._values()
    return tensor.detach().values() if "sparse" in str(tensor.layout) else tensor


def holders_of(tensor: Tensor) -> int:
    """How many references C++ has to a tensor. Python's object is one."""
    return tensor._use_count()  # type: ignore[attr-defined]


def pointer_methods() -> list[Any]:
    """The built-ins through which Python gets at memory with no op, before torch 2.13."""
    tensor, storage = torch._C.TensorBase, torch._C.StorageBase
    exports = [getattr(torch._C, name) for name in dir(torch._C) if name.startswith("_to_dlpack")]
    raw = "data_ptr", "_byteswap", "_set_from_file"
    shares = "_share_fd_cpu_", "_share_filename_cpu_", "_share_cuda_"
    return [tensor.numpy, tensor.data_ptr, *exports, *(getattr(storage, n) for n in raw + shares)]


def route_custom_op_bumps(bump: Callable[[Tensor], None]) -> None:
    """A custom_op moves the version of each tensor that it will write before it runs, which
    would pass for an unheard write. Have it call this to do so."""

    def bump_each(value: Any) -> None:
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, Tensor):
                bump(item)

    torch._library.custom_ops.increment_version = never_compiled(bump_each)  # type: ignore


def version_bumper() -> Any:
    return torch._C._increment_version


def allow_writes(view: Tensor, allowed: bool) -> None:
    """Lift or set the ban that a view from chunk, or from a Function, is under."""
    autograd: Any = torch._C._autograd
    meta = autograd.CreationMeta
    autograd._set_creation_meta(view, meta.DEFAULT if allowed else meta.IN_CUSTOM_FUNCTION)


def keeping_version(tensor: Tensor) -> AbstractContextManager[None]:
    return torch.autograd._unsafe_preserve_version_counter(tensor)


def is_in_training(node: Any) -> bool:
    names = "_saved_training", "_saved_train", "_saved_update"  # Each op has a word of its own.
    return all(getattr(node, name, True) for name in names)


def node_type(name: str) -> type:
    """A built-in node's class."""
    return getattr(torch._C._functions, name)  # type: ignore[attr-defined]


def running_backward() -> int:
    """The number of the backward call that is running on this thread, or -1."""
    return torch._C._current_graph_task_id()


def backward_keeps_graph() -> bool:
    """True outside a backward, where a node may be called any number of times."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def log_softmax_backward(grad: Tensor, output: Tensor, **out: Tensor) -> Tensor:
    """Along dimension 1."""
    return torch._log_softmax_backward_data(grad, output, 1, output.dtype, **out)


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_roots(call: types.FrameType) -> list[Any]:
    """The tensors or edges that this frame has started a backward from."""
    return list(call.f_locals.get("t_outputs", ()))


def backward_inputs(call: types.FrameType) -> tuple[Any, ...]:
    """What that backward has been asked to differentiate by, if anything."""
    return call.f_locals["args"][3]


def backward_gradients(call: types.FrameType) -> list[Tensor]:
    """Those that were given for its roots."""
    return [grad for grad in call.f_locals["args"][0] if grad is not None]


# Functions


def on_new_context(callback: Callable[[Any], None]) -> None:
    """Have every Function call this with its ctx just before forward, however it was reached."""
    cls: Any = torch.autograd.function.BackwardCFunction
    earlier = vars(cls).get("__init__")

    def both(ctx: Any, *_: Any) -> None:
        earlier(ctx)  # type: ignore[misc]
        callback(ctx)

    cls.__init__ = never_compiled(both) if earlier else callback


def backward_entries(ctx: Any) -> list[str]:
    """The attributes of a ctx through which the engine runs its backward."""
    return [name for name in ("apply", "apply_boxed") if hasattr(ctx, name)]


def is_checkpoint_function(cls: type) -> bool:
    return cls is getattr(sys.modules.get("torch.utils.checkpoint"), "CheckpointFunction", None)


def has_forward_hooks(module: torch.nn.Module, *, or_global: bool) -> bool:
    return bool(
        module._forward_hooks or (or_global and torch.nn.modules.module._global_forward_hooks)
    )


def has_global_module_hooks() -> bool:
    tables = torch.nn.modules.module
    in_forward = tables._global_forward_hooks or tables._global_forward_pre_hooks
    return bool(in_forward or tables._global_backward_hooks or tables._global_backward_pre_hooks)


def is_plain_call(module: torch.nn.Module) -> bool:
    """Whether calling it runs its forward alone, global hooks apart."""
    in_forward = module._forward_hooks or module._forward_pre_hooks
    has_hooks = in_forward or module._backward_hooks or module._backward_pre_hooks
    is_stocks = type(module).__call__ is torch.nn.Module._wrapped_call_impl
    return is_stocks and not has_hooks and module._compiled_call_impl is None


class PassiveMode(torch.overrides.TorchFunctionMode):
    """A function mode of ours that changes no call, and takes arguments of any type."""


def count_modes() -> tuple[int, int]:
    """The function modes and the dispatch modes, but for those that are known to change no op."""
    functions = torch._C._len_torch_function_stack()
    dispatches = torch._C._len_torch_dispatch_stack()
    if not (functions or dispatches):
        return 0, 0
    checkpoint = sys.modules.get("torch.utils.checkpoint")
    names = "_CachingTorchDispatchMode", "_CachedTorchDispatchMode"  # A selective checkpoint's.
    selective = (getattr(checkpoint, name, ()) for name in names)
    passive = PassiveMode, find("torch.utils._device.DeviceContext", ()), *selective
    return (
        sum(not isinstance(torch._C._get_function_stack_at(i), passive) for i in range(functions)),
        sum(not isinstance(torch._C._get_dispatch_stack_at(i), passive) for i in range(dispatches)),
    )


def _set_function_modes(modes: list[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def change_function_modes(change: Callable[[list[Any]], None]) -> None:
    """Let change edit this thread's stack of function modes, which ends with the innermost."""
    modes = list(map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack())))
    change(modes)
    try:
        _set_function_modes(modes)
    except BaseException:  # Ctrl-C must not leave the stack half built.
        _set_function_modes(modes)
        raise


def insert_function_mode(mode: Any) -> None:
    """Put a mode under the others, so that it sees each call last, and either may end first."""
    # The mode of torch.set_default_device insists on being the lowest.
    device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    change_function_modes(lambda modes: modes.insert(int(bool(modes) and modes[0] is device), mode))


def remove_function_mode(mode: Any) -> None:
    change_function_modes(lambda modes: modes.remove(mode) if mode in modes else None)


# Saved-tensor hooks


class HookStack(NamedTuple):
    """The functions behind saved_tensors_hooks and disable_saved_tensors_hooks."""

    push: Callable[[Any, Any], None]
    pop: Callable[[], None]
    top: Callable[[bool], Hooks | None]
    disable: Callable[..., None]
    enable: Callable[[], None]


_HOOK_STACK_NAMES = (
    "_push_saved_tensors_default_hooks",
    "_pop_saved_tensors_default_hooks",
    "_top_saved_tensors_default_hooks",
    "_saved_tensors_hooks_disable",
    "_saved_tensors_hooks_enable",
)
_HOOK_STACK = HookStack(*(find(f"torch._C._autograd.{name}", None) for name in _HOOK_STACK_NAMES))
push_hooks, pop_hooks, _, disable_hooks, enable_hooks = _HOOK_STACK


def route_hook_stack(stack: HookStack = _HOOK_STACK) -> None:
    """Make torch's Python code, and so checkpoint, save_on_cpu and torch.func, call these."""
    vars(torch._C._autograd).update(zip(_HOOK_STACK_NAMES, stack, strict=True))


def top_hooks(even_if_tracing: bool = False) -> Hooks | None:
    return _HOOK_STACK.top(even_if_tracing)


def hooks_are_allowed() -> bool:
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


# The dispatcher


def redispatch_to_stock(op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """Call stock's autograd kernel, which the patch leaves under AutogradOther."""
    keys = (keys & torch._C._after_autograd_keyset).add(torch.DispatchKey.AutogradOther)
    if torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PythonDispatcher):
        keys = keys.add(torch.DispatchKey.PythonDispatcher)  # A compiler may decompose the op.
    return op.redispatch(keys, *args, **kwargs)


def forget_dispatch(op: Any) -> None:
    """Drop the Python dispatcher's memory of op, which would outlive an override."""
    op._dispatch_cache.clear()


def forget_compiled_code() -> None:
    if "torch._dynamo" in sys.modules:
        find("torch._dynamo.reset_code_caches", torch.compiler.reset)()


def running_eagerly() -> AbstractContextManager[None]:
    """Neither run compiled code nor compile any, without importing Dynamo."""
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")
    return nullcontext()


def arguments_of(op: Any) -> Iterator[tuple[str, bool]]:
    """The name of each argument of op, and whether op declares that it writes to it."""
    for argument in getattr(getattr(op, "_schema", None), "arguments", ()):
        yield argument.name, bool(argument.alias_info and argument.alias_info.is_write)


def returns_new_tensor(op: Any) -> bool:
    """Whether the first result of op is a tensor, and no view."""
    return any(str(r.type) == "Tensor" and not r.alias_info for r in op._schema.returns[:1])


# Modules and source files


def leaves_of(value: Any) -> list[Any]:
    """All that stands in nested containers, those that libraries have registered included."""
    return torch.utils._pytree.tree_leaves(value)


def state_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's own parameters and buffers, to rebind without running its hooks."""
    return module._parameters, module._buffers


def cached_parametrizations() -> list[Tensor | None]:
    """The weights that a block of ``parametrize.cached()`` holds. They serve only a message."""
    return list(getattr(torch.nn.utils.parametrize, "_cache", {}).values())


def children_table(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def set_children_table(module: torch.nn.Module, children: dict[str, Any]) -> None:
    vars(module)["_modules"] = children


def drop_forward_hooks(module: torch.nn.Module) -> None:
    """Give module empty tables of its own, leaving the old ones as they are."""
    for table in ("_forward_hooks", "_forward_pre_hooks"):
        vars(module)[table] = type(vars(module)[table])()


def module_call_code() -> types.CodeType:
    """The code of the frame that holds a module call's positional ``args``."""
    return torch.nn.Module._call_impl.__code__


def outer_module_call_code() -> types.CodeType:
    """The code of the frame just outside that one, which a module's caller enters."""
    return torch.nn.Module._wrapped_call_impl.__code__


def engine_call_code() -> types.CodeType:
    """The code of the frame from which Python starts a backward."""
    return torch.autograd.graph._engine_run_backward.__code__


def may_start_recomputation(code: types.CodeType | None) -> bool:
    """Whether this code may be saving the inputs of a Function or of a checkpoint."""
    apply = getattr(torch.autograd.Function.apply, "__code__", None)  # It is in C from 2.14.
    checkpoint = getattr(sys.modules.get("torch.utils.checkpoint"), "__file__", None)
    return code is not None and (code is apply or code.co_filename == checkpoint)


def compiled_graph_globals() -> dict[str, Any] | None:
    """Of the module that runs a compiled graph. It moves the versions before the graph writes."""
    module = sys.modules.get("torch._functorch._aot_autograd.runtime_wrappers")
    return vars(module) if module else None


# The operators behind adaptive average pooling of any dimension.
ADAPTIVE_AVERAGE_POOLS = ("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")


# The compiler's backend


def add_to_each(tensors: list[Tensor], number: int) -> None:
    torch._foreach_add_(tensors, number)


def is_fake(value: Any) -> bool:
    return isinstance(value, torch._subclasses.FakeTensor)


def skip_frame_for(target: Any) -> None:
    """Have Dynamo run its frame eagerly, if this target of a node is a higher-order op."""
    if isinstance(target, torch._ops.HigherOrderOperator):
        raise torch._dynamo.exc.SkipFrame(f"safe_ops does not run {target.name()}")
