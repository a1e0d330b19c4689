"""The private names of torch's that each feature cannot do without.

A feature checks its names before it starts. Finding one missing later would not do: that could be
inside a backward, or in a callback whose error nobody sees.
"""

import functools

import torch

from .names import MISSING, find, is_older_than


def _under(owner: str, names: str) -> list[str]:
    return [f"{owner}.{name}" for name in names.split()]


_HOOKS = [
    *_under(
        "torch._C._autograd",
        """_push_saved_tensors_default_hooks _pop_saved_tensors_default_hooks
        _top_saved_tensors_default_hooks _saved_tensors_hooks_is_enabled
        _saved_tensors_hooks_disable _saved_tensors_hooks_enable""",
    ),
    *_under("torch._C._dynamo.eval_frame", "_FrameAction _FrameExecStrategy"),
    "torch._C._dynamo.eval_frame.set_code_exec_strategy",
    *_under("torch.Tensor", "_base _version"),
    "torch._C._current_autograd_node",
]
_OVERRIDES = [
    "torch._C._after_autograd_keyset",
    "torch.ops.aten.relu.default._dispatch_cache",
    "torch._C._dispatch_tls_is_dispatch_key_included",
]
_POOLS = _under("torch.ops.aten", "_adaptive_avg_pool2d _adaptive_avg_pool3d")
_GLOBAL_MODULE_HOOKS = _under(
    "torch.nn.modules.module",
    """_global_forward_hooks _global_forward_pre_hooks _global_backward_hooks
    _global_backward_pre_hooks""",
)
_MODULES = _under("torch.nn.Module()", "_parameters _buffers _modules")
_FUNCTION_MODES = [
    *_under(
        "torch._C",
        """_get_function_stack_at _len_torch_function_stack _pop_torch_function_stack
        _push_on_torch_function_stack""",
    ),
    "torch._GLOBAL_DEVICE_CONTEXT",
]
_SAVED_TENSORS = [
    *_HOOKS,
    *_under(
        "torch._C",
        """_DisableTorchDispatch _TorchDispatchModeKey _are_functorch_transforms_active
        _current_autograd_node _current_graph_task_id _data_address _functions _get_dispatch_mode
        _dispatch_tls_is_dispatch_key_included _increment_version _len_torch_dispatch_stack
        _storage_Use_Count""",
    ),
    *_under("torch.Tensor", "_use_count"),
    "torch.utils._python_dispatch._disable_current_modes",
    "torch.UntypedStorage._cdata",
    "torch._is_functional_tensor",
    "torch._library.custom_ops.increment_version",
    "torch.autograd.Variable._execution_engine",
    "torch.autograd._get_sequence_nr",
    "torch.autograd.graph._engine_run_backward",
    "torch.nn.Module._call_impl",
    "torch.ops.aten.relu.default._schema",
]
if is_older_than("2.13"):
    _SAVED_TENSORS += _under(
        "torch._C.StorageBase",
        "_byteswap _set_from_file _share_fd_cpu_ _share_filename_cpu_ _share_cuda_",
    )
_GUARDS = [
    *_SAVED_TENSORS,
    *_OVERRIDES,
    *_under("torch._C._autograd", "_get_creation_meta _set_creation_meta"),
    "torch._C._functions.NativeBatchNormBackward0._saved_training",
    "torch._C._functions.ReluBackward0._raw_saved_result",
    "torch.autograd._unsafe_preserve_version_counter",
    "torch.autograd.forward_ad._current_level",
    "torch.autograd.function.BackwardCFunction._sequence_nr",
    "torch.nn.Module()._forward_hooks",
    "torch.nn.modules._functions.BackwardHookFunction._backward_cls._forward_cls",
    *_GLOBAL_MODULE_HOOKS,
    *_FUNCTION_MODES,
]
_RECOMPUTE = [
    *_SAVED_TENSORS,
    *_OVERRIDES,
    "torch._C._autograd._get_current_graph_task_keep_graph",
    "torch._log_softmax_backward_data",
]
_FUSE = [
    *_under("torch._C", "_get_dispatch_stack_at _len_torch_dispatch_stack"),
    "torch._C._autograd._top_saved_tensors_default_hooks",
    "torch.ops.aten.relu.default._dispatch_cache",
    *_GLOBAL_MODULE_HOOKS,
    *_MODULES,
    *_FUNCTION_MODES,
    *_under("torch.nn.Module", "_call_impl _compiled_call_impl _wrapped_call_impl"),
    *_under("torch.nn.Module()", "_forward_hooks _forward_pre_hooks"),
    *_under("torch.nn.Module()", "_backward_hooks _backward_pre_hooks"),
]
NEEDS = {
    "patch": [*_HOOKS, *_MODULES, *_OVERRIDES, *_POOLS, *_GLOBAL_MODULE_HOOKS],
    "convert": [*_HOOKS, *_MODULES, *_FUNCTION_MODES],
    "fuse": _FUSE,
    "compile": _under("torch", "_foreach_add_ _subclasses.FakeTensor _ops.HigherOrderOperator"),
    "recompute": _RECOMPUTE,
    "memory_report": [*_RECOMPUTE, *_POOLS, *_FUSE, "torch.utils._pytree.tree_leaves"],
    "protect": _GUARDS,
    "diagnose": [*_GUARDS, *_MODULES, "torch.Tensor._values"],
}


@functools.cache
def require(feature: str) -> None:
    """Raise unless this torch has every private name that the feature needs."""
    if missing := [path for path in dict.fromkeys(NEEDS[feature]) if find(path) is MISSING]:
        raise RuntimeError(
            f"safe_ops.{feature}() cannot run on torch {torch.__version__}, which lacks "
            f"{', '.join(missing)}. Upgrade safe_ops, or use a torch that its README lists."
        )
