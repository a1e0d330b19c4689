#include "backward.h"

#include <ATen/ops/as_strided_copy.h>
#include <ATen/ops/zeros_like.h>

#include "../torch_assumptions.h"

namespace safe_ops {
namespace {

using autograd::variable_list;
using c10::DispatchKey;

PerDevice<bool> served_devices;

struct Producer {
  bool saves, saves_result;
};
thread_local std::unordered_map<const std::type_info*, Producer> producers;

Producer describe(const autograd::Node& node) {
  const auto known = producers.find(&typeid(node));
  return known == producers.end() ? Producer{true, true} : known->second;
}

const NodePointer& producer_of(const at::Tensor& x) {
  return x.is_view() ? x._base().grad_fn() : x.grad_fn();
}

// No tracer, transform or dispatch mode is waiting to see the ops that run.
bool thread_is_plain() {
  return c10::default_included_set.isSupersetOf(
      c10::impl::tls_local_dispatch_key_set().included_);
}

// torch 2.14 added torch.autograd.graph.node_creation_hook.
template <class Pointer>
void announce(const Pointer& node) {
  if constexpr (requires { fire_node_creation_hooks(node); })
    fire_node_creation_hooks(node);
}

}  // namespace

void serve(c10::Device device, bool served) { served_devices[device] = served; }

bool is_plain(const at::Tensor& t) {
  return is_ordinary(t) && !t._fw_grad(0).defined();
}

bool is_served_under_modes(const at::Tensor& x) {
  return is_plain(x) && served_devices[x.device()] && kernel_type(x.scalar_type()) &&
         thread_is_untraced();
}

bool is_served(const at::Tensor& x) {
  return thread_is_plain() && is_served_under_modes(x);
}

void describe_producer(const at::Tensor& x, bool saves, bool saves_result) {
  const autograd::Node& node = *producer_of(x);
  producers[&typeid(node)] = {saves, saves_result};
}

bool may_be_saved(const at::Tensor& x) {
  const autograd::Node* node =
      is_recording() && is_served(x) ? producer_of(x).get() : nullptr;
  if (!node) return false;
  const Producer known = describe(*node);
  if (known.saves_result) return true;
  // What else it has saved is one more tensor on the storage. A guard's is weak.
  return known.saves && (int(x.storage().use_count()) > 1 + x.is_view() ||
                         is_weakly_held(x.storage()));
}

bool is_recording() {
  return c10::GradMode::is_enabled() &&
         !c10::impl::tls_is_dispatch_key_excluded(DispatchKey::AutogradFunctionality);
}

bool is_spent(const at::Tensor& grad) {
  return is_sole_reference(grad) && may_reuse(grad.storage()) &&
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
  thread_local std::vector<NodePointer>* queue = nullptr;
  if (!producer_) return;
  next_edges_.clear();
  if (queue) {
    queue->push_back(std::move(producer_));
    return;
  }
  std::vector<NodePointer> waiting;
  queue = &waiting;
  while (producer_.reset(), !waiting.empty()) {
    producer_ = std::move(waiting.back());
    waiting.pop_back();
  }
  queue = nullptr;
}

void Backward::release_variables() {
  const std::lock_guard<std::mutex> lock(mutex_);
  for (auto& variable : kept_) variable.reset_data();
  watch.end();
}

void Backward::attach(const NodePointer& node, const at::Tensor& out, bool inplace,
                      const Tensors& kept) {
  auto& backward = static_cast<Backward&>(*node);
  if (inplace) {
    const NodePointer& producer = producer_of(out);
    if (producer && describe(*producer).saves) backward.producer_ = producer;
    autograd::rebase_history(out, node);
  } else {
    autograd::set_history(out, node);
  }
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
  watch.check(kept_[0]);
  Wanted wanted;
  for (size_t i = 0; i < num_outputs(); ++i) wanted[i] = task_should_compute_output(i);
  gradients(grad, kept, wanted, results);
  return results;
}

at::Tensor zeros_with(const autograd::Edge& edge, const at::Tensor& like) {
  const Unseen unseen;
  const auto& input = edge.function->input_metadata(edge.input_nr);
  const auto sizes = c10::asIntArrayRefSlow(input.shape_as_dim_vector(), "", 0);
  const auto options = like.options().dtype(input.dtype());
  const at::Tensor t = like.new_zeros({}, options).expand(sizes);
  autograd::impl::set_gradient_edge(t, edge);
  return t;
}

at::Tensor anchored(const at::Tensor& grad, const autograd::edge_list& anchors,
                    const at::Tensor& like) {
  at::Tensor zero;
  for (const autograd::Edge& edge : anchors) {
    if (!is_recording() || !edge.is_valid()) continue;
    const at::Tensor sum = at::as_strided_copy(zeros_with(edge, like), {0}, {1}).sum();
    zero = zero.defined() ? zero.add(sum) : sum;
  }
  return zero.defined() ? grad.sub(zero) : grad;  // Adding would turn -0.0 into 0.0.
}

void LinearBackward::gradients(const at::Tensor& grad, const Tensors& kept,
                               Wanted wanted, variable_list& results) const {
  at::Tensor result;
  if (is_plain(grad) && thread_is_untraced()) result = pull(grad, kept[0], kept[1]);
  if (!result.defined())
    result = anchored(pull_with_stock_ops(grad, kept[0], kept[1]), anchors(), kept[0]);
  for (size_t i = 0; i < results.size(); ++i)
    if (wanted[i]) results[i] = i < live ? result : at::zeros_like(grad);
}

autograd::edge_list LinearBackward::anchors() const {
  if (next_edges_.empty()) return {};  // It is a blank node.
  return {next_edges_.begin() + (inputs_are_anchors ? 0 : live), next_edges_.end()};
}

}  // namespace safe_ops
