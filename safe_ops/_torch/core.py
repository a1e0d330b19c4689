"""What the ops ask of torch's insides. Every private name here has a fallback.

A fallback may cost time, or leave a call to stock's op and stock's checks. It never changes a
value or a gradient.
"""

import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef

from .names import find, is_older_than

Function = TypeVar("Function", bound=Callable[..., Any])

# Routing

# Whether a torch.func transform is running. Dynamo can trace this.
is_transforming: Callable[[], bool] = find(
    "torch._C._are_functorch_transforms_active", lambda: False
)
# Suspends torch.func, so that an ordinary tensor's values can be read.
outside_transforms: Callable[[], contextlib.AbstractContextManager[None]] = find(
    "torch._C._DisableFuncTorch", contextlib.nullcontext
)
is_profiling: Callable[[], bool] = find("torch._C._autograd._profiler_enabled", lambda: True)
# None unless Dynamo is at work on this thread. On torch 2.8, is_compiling() does not show that.
compile_context: Callable[[], Any] = find("torch._guards.CompileContext.try_get", lambda: None)
# TorchScript is being taken out of torch.
is_jit_tracing: Callable[[], bool] = find("torch.jit.is_tracing", lambda: False)
_dispatch_modes = find("torch._C._len_torch_dispatch_stack", lambda: 1)
_is_functional = find("torch._is_functional_tensor", lambda _: False)
_is_key_included = find("torch._C._dispatch_tls_is_dispatch_key_included", lambda _: False)
# Before torch 2.12, Dynamo takes torch.compiler.is_exporting() to be always true.
_DYNAMO_ALWAYS_EXPORTS = is_older_than("2.12")


def is_exporting() -> bool:
    if _DYNAMO_ALWAYS_EXPORTS and torch.compiler.is_dynamo_compiling():
        return getattr(torch.compiler, "_is_exporting_flag", False)
    return torch.compiler.is_exporting()


def in_dual_level() -> bool:
    """Whether forward-mode AD may be on."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_wrapper(tensor: Tensor) -> bool:
    """Whether this strided tensor is a batched or functional wrapper, with no memory of its own."""
    try:
        tensor.untyped_storage()
    except NotImplementedError:
        return True
    return _is_functional(tensor)


def has_python_dispatch(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def in_dispatch_mode() -> bool:
    """Whether a dispatch mode may be active."""
    return _dispatch_modes() > 0


def in_tracing_mode() -> bool:
    """Whether a fake, proxy or functional dispatch mode may be active."""
    if _is_key_included(torch.DispatchKey.PreDispatch):
        return True
    if not in_dispatch_mode():
        return False
    try:
        keys = torch._C._TorchDispatchModeKey
        return any(
            torch._C._get_dispatch_mode(key) is not None
            for key in (keys.FAKE, keys.PROXY, keys.FUNCTIONAL)
        )
    except AttributeError:
        return True


_top_hooks = find("torch._C._autograd._top_saved_tensors_default_hooks", None)


def active_unpack_hook() -> Any:
    """That of the innermost saved-tensor hooks, or None if there are none or that is not known."""
    hooks = _top_hooks and _top_hooks(True)
    return hooks[1] if hooks else None


def never_compiled(function: Function, *, nor_its_callees: bool = True) -> Function:
    """Keep Dynamo out of a callback, without importing Dynamo."""
    try:
        frames = torch._C._dynamo.eval_frame
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(skip, skip if nor_its_callees else default)
        frames.set_code_exec_strategy(function.__code__, strategy)
    except AttributeError:
        pass  # Dynamo then traces what it can of the function, and runs the rest.
    return function


def without_torch_function() -> contextlib.AbstractContextManager[None]:
    """Neither a mode nor a subclass sees our look at a tensor. A subclass may forbid even that."""
    return torch._C.DisableTorchFunction()


# On torch 2.8, a library that is built without these cannot take the objects that torch has bound.
PYBIND11_TAGS: dict[str, str | None] = {
    f"PYBIND11_{name}": find(f"torch._C._PYBIND11_{name}", None)
    for name in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI")
}

# Tensors and nodes

_HAS_VERSIONS, _moving = hasattr(Tensor, "_version"), itertools.count(0, 2)
_HAS_NODE_NUMBERS = hasattr(torch.autograd.function.BackwardCFunction, "_sequence_nr")
_HOOK_FUNCTION = find("torch.nn.modules._functions.BackwardHookFunction", None)
_COPY_SLICES = find("torch._C._functions.CopySlices", None)
_revive = find("torch.UntypedStorage._new_with_weak_ptr", None)
_running_node = find("torch._C._current_autograd_node", lambda: None)


def base_of(tensor: Tensor) -> Tensor:
    base = getattr(tensor, "_base", None)
    return tensor if base is None else base


def version_of(tensor: Tensor) -> int:
    """Where that cannot be read, it seems to move all the time."""
    return tensor._version if _HAS_VERSIONS else next(_moving)


def version_reader(tensor: Tensor) -> Callable[[], int]:
    """Reads its version at any later time. It holds no memory, but for a subclass's."""
    counter = tensor.detach()
    if not has_python_dispatch(tensor):
        nothing = tensor.new_empty(0)
        with torch.inference_mode():  # The guards must not take this for the program's doing.
            counter.data = nothing
    return functools.partial(version_of, counter)


def watch_version(tensor: Tensor) -> Callable[[], bool]:
    """A test of whether its version has moved."""
    read, version = version_reader(tensor), version_of(tensor)
    return lambda: read() != version


def sequence_number(node: Any) -> int:
    return node._sequence_nr() if _HAS_NODE_NUMBERS else -1


def running_node() -> Any:
    """Use this sparingly, like grad_fn: from torch 2.13, a chain of some 30,000 built-in
    nodes that Python has seen overflows the stack when it is freed."""
    return _running_node()


def function_of(node: Any) -> type:
    """The Function of a node, or ``object`` for a built-in node."""
    return getattr(node, "_forward_cls", object)


def is_compiled_node(node: Any) -> bool:
    """Whether this Function's node runs a compiled graph, which declares all that it writes."""
    return hasattr(function_of(node), "_aot_id")


def is_hook_function(cls: type) -> bool:
    """Whether this is the Function with which a module's backward hooks are set up."""
    return cls is _HOOK_FUNCTION


def inner_node(node: Any) -> Any:
    """The node of an in-place op on a view, which CopySlices hides. None before torch 2.14."""
    return getattr(node, "_wrapped_node", None) if type(node) is _COPY_SLICES else node


HAS_SEQUENCE_NUMBERS = find("torch.autograd._get_sequence_nr", None) is not None
next_sequence_number: Callable[[], int] = find("torch.autograd._get_sequence_nr", lambda: 0)


def storage_id(tensor: Tensor) -> int:
    """The identity of a storage. Unlike data_ptr(), this hands out no pointer."""
    storage = tensor.untyped_storage()
    return getattr(storage, "_cdata", id(storage))  # A storage keeps its Python object for life.


def weak_storage(tensor: Tensor) -> Callable[[], torch.UntypedStorage | None]:
    """A weak reference, which also keeps another storage from taking that one's identity.

    Before torch 2.10, what a plain weakref gives may be freed, even while it is being used.
    """
    plain, weak = weakref.ref(tensor.untyped_storage()), StorageWeakRef(tensor.untyped_storage())
    return lambda: _revive(weak.cdata) if _revive else plain()


def hook_tables_of(leaf: Tensor) -> list[dict[int, Any]]:
    """Where they cannot be read, it seems to have a hook."""
    names = "_backward_hooks", "_post_accumulate_grad_hooks"
    return [getattr(leaf, name, {0: print}) or {} for name in names]


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors, here or in C++, use this storage. If that is not known, very many."""
    try:
        return torch._C._storage_Use_Count(storage._cdata) - 1
    except AttributeError:
        return sys.maxsize


def address_of(tensor: Tensor) -> int:
    """Of its storage. Unlike data_ptr(), this does not ask to write."""
    return getattr(torch._C, "_data_address", Tensor.data_ptr)(tensor)


def is_restricted_view(tensor: Tensor) -> bool:
    """Whether this may have come from chunk or the like, or been made under no_grad."""
    try:
        autograd: Any = torch._C._autograd
        return (
            tensor._base is not None
            and autograd._get_creation_meta(tensor) != autograd.CreationMeta.DEFAULT
        )
    except AttributeError:
        return True


def _assert_on_host(condition: Tensor, message: str) -> None:
    if not condition:
        raise IndexError(message)


assert_on_device: Callable[[Tensor, str], None] = find("torch._assert_async", _assert_on_host)


@functools.cache
def slot_names(node_type: type) -> frozenset[str]:
    """What nodes of this type call the tensors that they save."""
    prefix = "_raw_saved_"
    return frozenset(name[len(prefix) :] for name in dir(node_type) if name.startswith(prefix))


def raw_slots(node: Any, name: str) -> Any:
    """One packed tensor, or a tuple of them, which is empty once backward has run."""
    try:
        return getattr(node, f"_raw_saved_{name}")
    except RuntimeError:
        return ()


def unpack_slots(node: Any, name: str) -> Any:
    """This raises stock's error if a saved tensor of that name has been overwritten."""
    return getattr(node, "saved_tensors" if is_function_node(node) else f"_saved_{name}")


def is_function_node(node: Any) -> bool:
    """Whether this is the node of an autograd Function that is written in Python."""
    return isinstance(node, torch.autograd.function.FunctionCtx)
