#include "backward.h"

#include <ATen/ops/zeros_like.h>

#include "../torch_assumptions.h"

namespace safe_ops {
namespace {

using autograd::variable_list;
using c10::DispatchKey;
using python::Producer;

std::atomic<WriteListener> write_listener{nullptr};
std::atomic<Recorder> recorder{nullptr};
PerDevice<bool> served_devices;

// No tracer, transform or dispatch mode is waiting to see the ops that run.
bool thread_is_plain() {
  return c10::default_included_set.isSupersetOf(
      c10::impl::tls_local_dispatch_key_set().included_);
}

// torch 2.14 added torch.autograd.graph.node_creation_hook.
template <class NodePointer>
void announce(const NodePointer& node) {
  if constexpr (requires { fire_node_creation_hooks(node); })
    fire_node_creation_hooks(node);
}

}  // namespace

void set_write_listener(WriteListener listener) { write_listener = listener; }

void set_recorder(Recorder given) { recorder = given; }

void serve(c10::Device device, bool served) { served_devices[device] = served; }

bool is_plain(const at::Tensor& t) {
  return is_ordinary(t) && !t._fw_grad(0).defined();
}

bool is_served(const at::Tensor& x) {
  return is_plain(x) && served_devices[x.device()] && thread_is_plain() &&
         kernel_type(x.scalar_type());
}

bool is_recording() {
  return c10::GradMode::is_enabled() &&
         !c10::impl::tls_is_dispatch_key_excluded(DispatchKey::AutogradFunctionality);
}

// On a GPU another stream could still be reading it.
bool is_spent(const at::Tensor& grad) {
  return grad.is_cpu() && is_sole_reference(grad) && is_private(grad.storage()) &&
         !grad.requires_grad() && !grad.is_inference();
}

bool is_expanded(const at::Tensor& x) {
  return !x.is_non_overlapping_and_dense() &&
         std::ranges::count(x.strides(), int64_t{0}) > 0;
}

bool can_write(const at::Tensor& x, const at::Tensor& other, bool record) {
  return x.is_non_overlapping_and_dense() &&
         (!x.is_inference() || c10::InferenceMode::is_enabled()) &&
         !(other.defined() && other.is_alias_of(x)) &&
         autograd::can_mutate_inplace(x, record) ==
             autograd::can_mutate_inplace_result::success;
}

void run_kernels(const at::Tensor& x, bool inplace, c10::function_ref<void()> kernels) {
  const auto run = [&] {
    const at::AutoDispatchBelowADInplaceOrView below;
    kernels();
    if (inplace) autograd::impl::bump_version(x);
  };
  const WriteListener listener = inplace ? write_listener.load() : nullptr;
  listener ? listener(x, true, run) : run();
}

void run_recorded(at::TensorList inputs, bool has_node,
                  c10::function_ref<Made(bool)> kernels) {
  const Recorder listening = has_node ? recorder.load() : nullptr;
  listening ? listening(inputs, kernels) : void(kernels(false));
}

at::Tensor order_tensor(const Order& order) {
  at::Tensor t = at::detail::empty_cpu({int64_t(order.size())}, at::kByte);
  std::copy(order.begin(), order.end(), static_cast<uint8_t*>(t.mutable_data_ptr()));
  return t;
}

Order read_order(const at::Tensor& saved, int64_t dim) {
  TORCH_CHECK(saved.defined() && saved.scalar_type() == at::kByte,
              "safe_ops: a saved-tensor hook lost a uint8 tensor or changed its type");
  const at::Tensor t = saved.is_cpu() ? saved.contiguous() : saved.cpu();
  const uint8_t* bytes = t.const_data_ptr<uint8_t>();
  const Order order(bytes, bytes + t.numel());
  const Order all = usual_order(dim);
  TORCH_CHECK(std::is_permutation(order.begin(), order.end(), all.begin(), all.end()),
              "safe_ops: the saved order does not fit a gradient of ", dim,
              " dimensions");
  return order;
}

Backward::~Backward() {
  thread_local std::vector<Producer>* queue = nullptr;
  if (!producer) return;
  next_edges_.clear();
  if (queue) {
    queue->push_back(std::move(producer));
    return;
  }
  std::vector<Producer> waiting;
  queue = &waiting;
  while (producer.reset(), !waiting.empty()) {
    producer = std::move(waiting.back());
    waiting.pop_back();
  }
  queue = nullptr;
}

void Backward::release_variables() {
  const std::lock_guard<std::mutex> lock(mutex_);
  for (auto& variable : kept_) variable.reset_data();
}

void Backward::attach(const Producer& node, const at::Tensor& out, bool inplace,
                      const Tensors& kept) {
  if (inplace) {
    autograd::rebase_history(out, node);
  } else {
    autograd::set_history(out, node);
  }
  auto& backward = static_cast<Backward&>(*node);
  backward.kept_.reserve(kept.size());
  for (const at::Tensor& t : kept) backward.kept_.emplace_back(t, false);
  announce(node);
}

variable_list Backward::apply(variable_list&& grads) {
  const std::lock_guard<std::mutex> lock(mutex_);
  const at::Tensor grad = std::move(grads[0]);
  variable_list results(num_outputs());
  if (!grad.defined()) return results;
  Tensors kept;
  for (const auto& variable : kept_) kept.push_back(variable.unpack());
  watch.check(*this, kept_[0]);
  Wanted wanted;
  for (size_t i = 0; i < results.size(); ++i) wanted[i] = task_should_compute_output(i);
  gradients(grad, kept, wanted, results);
  return results;
}

at::Tensor Backward::tensor_with(const autograd::Edge& edge, const at::Tensor& like) {
  if (!edge.is_valid()) return {};
  const auto& input = edge.function->input_metadata(edge.input_nr);
  const auto sizes = c10::asIntArrayRefSlow(input.shape_as_dim_vector(), "", 0);
  const at::Tensor t = allocate(sizes, at::DimVector(sizes.size(), 0), like,
                                c10::typeMetaToScalarType(input.dtype()));
  autograd::impl::set_gradient_edge(t, edge);
  return t;
}

void LinearBackward::gradients(const at::Tensor& grad, const Tensors& kept,
                               Wanted wanted, variable_list& results) const {
  at::Tensor result;
  if (is_plain(grad) && thread_is_plain()) result = pull(grad, kept[0], kept[1]);
  if (!result.defined()) result = pull_in_python(grad, kept[0], kept[1]);
  for (size_t i = 0; i < results.size(); ++i)
    if (wanted[i]) results[i] = i < live ? result : at::zeros_like(grad);
}

autograd::edge_list LinearBackward::anchors() const {
  return {next_edges_.begin() + (inputs_are_anchors ? 0 : live), next_edges_.end()};
}

variable_list LinearBackward::anchored_tensors(const at::Tensor& like) const {
  variable_list stand_ins;
  for (const auto& edge : is_recording() ? anchors() : autograd::edge_list{})
    if (edge.is_valid()) stand_ins.push_back(tensor_with(edge, like));
  return stand_ins;
}

}  // namespace safe_ops
