"""Every private or unstable name of torch that this package uses.

Names are looked up when they are called, so that one that moves breaks only its own
feature. tests/test_torch_internals.py says which one it was.
"""

import sys
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

Function = TypeVar("Function", bound=Callable[..., Any])
Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]
DispatchMode = TorchDispatchMode

# Building


def cxx11_abi() -> int:
    return int(torch._C._GLIBCXX_USE_CXX11_ABI)


# Routing


def is_transforming() -> bool:
    """Whether a torch.func transform is running. Dynamo can trace this."""
    return torch._C._are_functorch_transforms_active()


def outside_transforms() -> AbstractContextManager[None]:
    """Suspend torch.func, so that an ordinary tensor's values can be read."""
    return torch._C._DisableFuncTorch()


def is_exporting() -> bool:
    """Dynamo in torch 2.11 takes torch.compiler.is_exporting() to be always true."""
    return torch.compiler._is_exporting_flag


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def is_wrapper(tensor: Tensor) -> bool:
    """Whether this is a batched or functional wrapper, with no memory of its own."""
    return (
        torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch._C._functorch.is_legacy_batchedtensor(tensor)
        or torch._is_functional_tensor(tensor)
    )


def has_python_dispatch(tensor: Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(torch.DispatchKey.Python)


def outside_dispatch_modes() -> AbstractContextManager[None]:
    return _disable_current_modes()


def in_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def in_tracing_mode() -> bool:
    """Whether a fake, proxy or functional dispatch mode is active."""
    if torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PreDispatch):
        return True
    if not in_dispatch_mode():
        return False
    keys = torch._C._TorchDispatchModeKey
    return any(
        torch._C._get_dispatch_mode(key) is not None
        for key in (keys.FAKE, keys.PROXY, keys.FUNCTIONAL)
    )


def never_compiled(function: Function) -> Function:
    """Keep Dynamo out of a callback and its callees, without importing Dynamo."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


# Tensors and nodes


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int:
    return tensor._version


def storage_id(tensor: Tensor) -> int:
    """The identity of a storage. Unlike data_ptr(), this trips no write barrier."""
    return tensor.untyped_storage()._cdata


def is_restricted_view(tensor: Tensor) -> bool:
    """Whether this came from chunk or the like, or was made under no_grad."""
    autograd: Any = torch._C._autograd
    return (
        tensor._base is not None
        and autograd._get_creation_meta(tensor) != autograd.CreationMeta.DEFAULT
    )


def assert_on_device(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def result_slot(node: Node | None) -> Any:
    """The slot in which a node keeps its own output, if it has one."""
    return getattr(node, "_raw_saved_result", None)


def saved_result(node: Any) -> Tensor:
    return node._saved_result


def saved_training_flag(node: Node, default: bool) -> bool:
    return getattr(node, "_saved_training", default)


def sequence_number(node: Node) -> int:
    return node._sequence_nr()


def next_sequence_number() -> int:
    return torch.autograd._get_sequence_nr()


def running_node() -> Node | None:
    return torch._C._current_autograd_node()


def running_backward() -> int:
    """The number of the backward call that is running on this thread, or -1."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Saved-tensor hooks

push_hooks = torch._C._autograd._push_saved_tensors_default_hooks


def pop_hooks() -> None:
    torch._C._autograd._pop_saved_tensors_default_hooks()


def top_hooks() -> Hooks | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def hooks_are_allowed() -> bool:
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


def route_hook_pushes(push: Callable[..., None]) -> None:
    """Make saved_tensors_hooks, and so checkpoint and save_on_cpu, call push."""
    torch._C._autograd._push_saved_tensors_default_hooks = push


# The dispatcher


def redispatch_to_stock(op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """Call stock's autograd kernel, which the patch leaves under AutogradOther."""
    keys = (keys & torch._C._after_autograd_keyset).add(torch.DispatchKey.AutogradOther)
    return op.redispatch(keys, *args, **kwargs)


def forget_dispatch(op: Any) -> None:
    """Drop the Python dispatcher's memory of op, which would outlive an override."""
    op._dispatch_cache.clear()


def destroy_library(library: torch.library.Library) -> None:
    library._destroy()


def forget_compiled_code() -> None:
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()


def inner_version_bumps(op: Any) -> AbstractContextManager[None]:
    """Undo a dispatch mode's side effect on ops, such as foreach, whose parts bump versions."""
    key = torch.DispatchKey.ADInplaceOrView
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
        return nullcontext()
    return torch._C._SetExcludeDispatchKeyGuard(key, False)


def arguments_of(op: Any) -> Iterator[tuple[str, bool]]:
    """The name of each argument of op, and whether op declares that it writes to it."""
    for argument in getattr(getattr(op, "_schema", None), "arguments", ()):
        yield argument.name, bool(argument.alias_info and argument.alias_info.is_write)


# Modules and source files


def state_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's own parameters and buffers, to rebind without running its hooks."""
    return module._parameters, module._buffers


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


# Below torch's folder, the code that moves a version counter before it writes.
EARLY_BUMPERS = ("_functorch/_aot_autograd", "_library/custom_ops.py", "library.py")
# The operators behind adaptive average pooling of any dimension.
ADAPTIVE_AVERAGE_POOLS = ("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
