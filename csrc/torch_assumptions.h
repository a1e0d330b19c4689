// All that the extension assumes of torch beyond what its headers declare. Read this
// file against each new release. _torch/hooks.py lists the hooks, and probes them.
#pragma once

#include <ATen/MapAllocator.h>
#include <ATen/core/Tensor.h>
#include <Python.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <cstring>
#include <string_view>
#include <typeinfo>

namespace safe_ops {

// Dispatch keys

// A strided CPU or CUDA tensor, with no wrapper, lazy bit or Python dispatch.
inline bool is_ordinary(const at::Tensor& t) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kOrdinary(
      {DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::ADInplaceOrView,
       DispatchKey::AutogradCPU, DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA});
  return kOrdinary.isSupersetOf(t.key_set());
}

// No tracer or transform is waiting to see the ops that run. A dispatch mode may be,
// and so may the mode of is_grads_batched, which only forbids random numbers.
inline bool thread_is_untraced() {
  using c10::DispatchKey;
  using Key = c10::impl::TorchDispatchModeKey;
  const c10::DispatchKeySet modes(
      {DispatchKey::Python, DispatchKey::PythonTLSSnapshot, DispatchKey::VmapMode});
  for (const Key key : {Key::FAKE, Key::PROXY, Key::FUNCTIONAL})
    if (c10::impl::TorchDispatchModeTLS::get_mode(key)) return false;
  return (c10::default_included_set | modes)
      .isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_);
}

// A kernel of ours at AutogradCPU and AutogradCUDA leaves stock's to be found under
// AutogradOther. A compiler's decompositions must get the turn that ours has taken.
inline c10::DispatchKeySet keys_of_stock(c10::DispatchKeySet keys) {
  const auto included = c10::impl::tls_local_dispatch_key_set().included_;
  return (keys & c10::after_autograd_keyset).add(c10::DispatchKey::AutogradOther) |
         (included & c10::DispatchKeySet(c10::DispatchKey::PythonDispatcher));
}

// Mangled names, of classes that torch does not export

// Whether this is the node of a Function that is written in Python.
template <class Node>
bool is_python_function(const Node& node) {
  return std::string_view(typeid(node).name()) == "N5torch8autograd6PyNodeE";
}

// Whether this hook of a node or a tensor has a table of Python's hooks, as `dict`.
template <class Hook>
bool is_python_hook(const Hook& hook) {
  return std::string_view(typeid(hook).name()).find("PyFunction") !=
         std::string_view::npos;
}

// Whether this is one of torch's generated nodes, which write to no saved tensor.
template <class Node>
bool is_generated(const Node& node) {
  return std::string_view(typeid(node).name())
      .starts_with("N5torch8autograd9generated");
}

// Whether this is the node of a sum of two tensors.
template <class Node>
bool is_sum(const Node& node) {
  return std::string_view(typeid(node).name()) ==
         "N5torch8autograd9generated12AddBackward0E";
}

// Whether this is the node of softmax or log_softmax. Either passes its gradient to one
// op, and has no other use for it.
template <class Node>
bool is_softmax(const Node& node) {
  const std::string_view name = typeid(node).name();
  return name == "N5torch8autograd9generated16SoftmaxBackward0E" ||
         name == "N5torch8autograd9generated19LogSoftmaxBackward0E";
}

// Storages and reference counts

// Memory that only this storage reaches. What NumPy has seen is not resizable, and
// shared or copy-on-write memory has a context of its own.
inline bool is_private(const c10::Storage& storage) {
  const c10::DataPtr& data = storage.data_ptr();
  return storage.resizable() && data.get() == data.get_context();
}

// Whether memory that nothing else holds may be overwritten now. On a GPU another
// stream could still be reading it, and only the caching allocator would know.
inline bool may_reuse(const c10::Storage& storage) {
  return storage.device().is_cpu() && is_private(storage);
}

// How many tensors and other holders a storage has. Its Python object, once made, lives
// as long as it does, and counts only while Python code has it. As python_object_of()
// below, this is a template for the sake of older releases.
template <class Storage>
int64_t holders_of(const Storage& storage) {
  PyObject* object = storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj();
  return int64_t(storage.use_count()) - (object && Py_REFCNT(object) == 1);
}

// A slice of a storage, such as safetensors makes for each weight, has the whole as its
// context. This is the deleter of such slices, once recompute.cpp has seen one.
inline c10::DeleterFnPtr slice_deleter = nullptr;

// Whether it is part of a file whose mapping no other process can write.
inline bool is_privately_mapped(const c10::DataPtr& data) {
  if (slice_deleter && data.get_deleter() == slice_deleter)
    return is_privately_mapped(
        static_cast<c10::StorageImpl*>(data.get_context())->data_ptr());
  const at::MapAllocator* mapping = at::MapAllocator::fromDataPtr(data);
  return mapping && !(mapping->flags() &
                      (at::ALLOCATOR_MAPPED_SHARED | at::ALLOCATOR_MAPPED_SHAREDMEM));
}

// Whether anything, such as a guard's record, has a weak reference to the storage. A
// living storage counts one of its own, and the test makes another.
inline bool is_weakly_held(const c10::Storage& storage) {
  return storage.getWeakStorageImpl().weak_use_count() > 2;
}

// A tensor that Python has seen keeps its object for life. This is a template because
// only the guards use it, and torch before 2.11 has no such method.
template <class Tensor>
PyObject* python_object_of(const Tensor& t) {
  return t.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
}

// Whether Python code has this tensor. Before torch 2.10, C++ takes the object over
// once it has not.
template <class Tensor>
bool python_holds(const Tensor& t) {
  auto* slot = t.unsafeGetTensorImpl()->pyobj_slot();
  if constexpr (requires { slot->load_pyobj(); }) {
    return slot->load_pyobj() && Py_REFCNT(slot->load_pyobj()) > 1;
  } else {
    return slot->_unchecked_untagged_pyobj() && !slot->owns_pyobj();
  }
}

// Memory that an op has just allocated, which no other tensor and no Python code has.
template <class Tensor>
bool is_temporary(const Tensor& t) {
  return !python_object_of(t) && t.storage().use_count() == 1;
}

// The engine hands a node its only reference to a gradient that nothing else can see.
inline bool is_sole_reference(const at::Tensor& t) {
  return t.use_count() == 1 && t.storage().use_count() == 1;
}

// The same by the engine's own rule for adding to a gradient in place.
// The gradient may be a whole view, with a Python object that no Python code has.
template <class Tensor>
bool is_stealable(const Tensor& t) {
  const auto has_one_holder = [](const auto& each) {
    PyObject* object = python_object_of(each);
    return each.use_count() == 1u + (object != nullptr) &&
           (!object || Py_REFCNT(object) == 1);
  };
  return has_one_holder(t) && (!t.is_view() || has_one_holder(t._base())) &&
         holders_of(t.storage()) == 1 + t.is_view() && may_reuse(t.storage()) &&
         t.nbytes() == t.storage().nbytes();
}

// A version counter is one pointer, to what the views of a tensor share.
inline const void* identity_of(const c10::VariableVersion& counter) {
  static_assert(sizeof(counter) == sizeof(void*));
  const void* shared;
  std::memcpy(&shared, &counter, sizeof(shared));
  return shared;
}

// Tables of ops

// What an op does to an argument.
enum class Effect {
  kNothing,
  kWrites,
  kRefills,     // It copies into it, and so may well leave the values as they were.
  kOut,         // It may resize it first.
  kReshapes,    // It changes the tensor's sizes, strides or storage, and no byte.
  kShares,      // It makes the storage copy-on-write.
  kStatistics,  // Batch norm saves and updates them in training, and never reads them
                // back.
  kNoise,       // RReLU saves it blank and then fills it. Backward needs it as filled.
};

// What the schemas leave unsaid.
struct Unsaid {
  std::string_view op, argument;
  Effect effect;
};
constexpr Unsaid kUnsaid[] = {
#define SAFE_OPS_STATISTICS(op) \
  {op, "running_mean", Effect::kStatistics}, { op, "running_var", Effect::kStatistics }
    SAFE_OPS_STATISTICS("aten::batch_norm"),
    SAFE_OPS_STATISTICS("aten::instance_norm"),
    SAFE_OPS_STATISTICS("aten::native_batch_norm"),
    SAFE_OPS_STATISTICS("aten::cudnn_batch_norm"),
    SAFE_OPS_STATISTICS("aten::miopen_batch_norm"),
    SAFE_OPS_STATISTICS("aten::_batch_norm_impl_index"),
    SAFE_OPS_STATISTICS("aten::_batch_norm_with_update"),
    SAFE_OPS_STATISTICS("aten::_native_batch_norm_legit"),
    SAFE_OPS_STATISTICS("aten::batch_norm_update_stats"),
    SAFE_OPS_STATISTICS("aten::batch_norm_gather_stats"),
    SAFE_OPS_STATISTICS("aten::batch_norm_gather_stats_with_counts"),
#undef SAFE_OPS_STATISTICS
    {"aten::rrelu_with_noise", "noise", Effect::kNoise},
    {"aten::rrelu_with_noise_", "noise", Effect::kNoise},
    {"aten::_lazy_clone", "self", Effect::kShares},
    {"aten::requires_grad_", "self", Effect::kNothing},
    {"aten::detach_", "self", Effect::kNothing},
    {"aten::retain_grad", "self", Effect::kNothing},
    {"aten::record_stream", "self", Effect::kNothing},
    // How DDP and FSDP bring a tensor up to date.
    {"aten::copy_", "self", Effect::kRefills},
    {"aten::_foreach_copy_", "self", Effect::kRefills},
    {"aten::split_with_sizes_copy", "out", Effect::kRefills},
    {"fsdp::copy_", "tensor", Effect::kRefills},
    {"fsdp::_all_gather_copy_out_", "self", Effect::kRefills},
    {"fsdp::split_with_sizes_copy", "out", Effect::kRefills},
};

// These ask for writable pointers to what they only read, so they are heard as well.
constexpr std::string_view kReaders[] = {
    "aten::mkldnn_rnn_layer",
    "aten::mkldnn_rnn_layer_backward",
    "aten::_cudnn_rnn",
    "aten::_cudnn_rnn_backward",
    "aten::miopen_rnn",
    "aten::miopen_rnn_backward",
    "aten::cudnn_batch_norm_backward",
    "aten::_scaled_dot_product_flash_attention",
    "aten::_scaled_dot_product_flash_attention_backward",
    "aten::_scaled_dot_product_flash_attention_for_cpu",
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward",
    "aten::_scaled_dot_product_efficient_attention",
    "aten::_scaled_dot_product_efficient_attention_backward",
    "aten::_scaled_dot_product_cudnn_attention",
    "aten::_scaled_dot_product_cudnn_attention_backward",
    "aten::_flash_attention_forward",
    "aten::_flash_attention_backward",
    "aten::_efficient_attention_forward",
    "aten::_efficient_attention_backward",
};

}  // namespace safe_ops
