// The C++ twin of safe_ops/_ops/autograd.py, which small tensors need to match stock's
// speed.
#include "node.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include "../ordinary.h"
#include "layout.h"
#include "python.h"

namespace safe_ops {
namespace {

namespace autograd = torch::autograd;
using autograd::variable_list;
using c10::DispatchKey;
using python::Producer;

std::atomic<WriteListener> write_listener{nullptr};
std::atomic<bool> serves_cpu{false}, serves_cuda{false};

bool is_plain(const at::Tensor& t) {
  return is_ordinary(t) && !t._fw_grad(0).defined();
}

// No tracer, transform or dispatch mode is waiting to see the ops that run.
bool thread_is_plain() {
  return c10::default_included_set.isSupersetOf(
      c10::impl::tls_local_dispatch_key_set().included_);
}

bool is_recording() {
  return c10::GradMode::is_enabled() &&
         !c10::impl::tls_is_dispatch_key_excluded(DispatchKey::AutogradFunctionality);
}

// torch 2.13 moved nodes from shared_ptr to intrusive_ptr.
template <class N>
auto make_node() {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, N>) {
    return c10::make_intrusive<N>();
  } else {
    return std::shared_ptr<N>(new N(), [](auto* node) { deleteNode(node); });
  }
}

// torch 2.14 added torch.autograd.graph.node_creation_hook.
template <class NodePointer>
void announce(const NodePointer& node) {
  if constexpr (requires { fire_node_creation_hooks(node); })
    fire_node_creation_hooks(node);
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
  Order all(dim);
  std::iota(all.begin(), all.end(), 0);
  TORCH_CHECK(std::is_permutation(order.begin(), order.end(), all.begin(), all.end()),
              "safe_ops: the saved order does not fit a gradient of ", dim,
              " dimensions");
  return order;
}

// Nothing else can see this gradient, so the result may take its memory. On a GPU
// another stream could still be reading it.
bool is_spent(const at::Tensor& grad) {
  return grad.is_cpu() && grad.use_count() == 1 && grad.storage().use_count() == 1 &&
         is_private(grad.storage()) && !grad.requires_grad() && !grad.is_inference();
}

// The first `live` edges get the masked gradient. Any others get zeros: they are the
// anchors that keep an activation's input in the graph of its gradient, as in stock.
struct MaskBackward final : autograd::Node {
  autograd::SavedVariable mask, order;
  Call call{};
  size_t live = 1;
  bool inputs_are_anchors = false;
  // A node that Python has seen is freed by recursion, and a long chain of them would
  // overflow the stack. So this one keeps its spared producer, and frees it in a loop.
  Producer producer;

  ~MaskBackward() override {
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

  std::string name() const override { return "SafeMaskBackward"; }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    mask.reset_data();
    order.reset_data();
  }

  void save(const at::Tensor& bits, const at::Tensor& dims) {
    mask = autograd::SavedVariable(bits, false);
    order = autograd::SavedVariable(dims, false);
  }

  autograd::edge_list anchors() const {
    return {next_edges_.begin() + (inputs_are_anchors ? 0 : live), next_edges_.end()};
  }

  variable_list apply(variable_list&& grads) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    const at::Tensor grad = std::move(grads[0]);
    variable_list results(num_outputs());
    if (!grad.defined()) return results;
    const at::Tensor bits = mask.unpack(), dims = order.unpack();
    const at::Tensor masked = is_plain(grad) && thread_is_plain()
                                  ? apply_mask(grad, bits, dims)
                                  : apply_mask_in_python(grad, bits, dims);
    for (size_t i = 0; i < results.size(); ++i)
      if (task_should_compute_output(i))
        results[i] = i < live ? masked : at::zeros_like(grad);
    return results;
  }

  at::Tensor apply_mask(const at::Tensor& grad, const at::Tensor& bits,
                        const at::Tensor& dims) const {
    RECORD_FUNCTION("safe_ops::apply_mask", c10::ArrayRef<const c10::IValue>{});
    const Order packed_in = read_order(dims, grad.dim());
    at::Tensor out;
    {
      const at::AutoDispatchBelowADInplaceOrView below;
      const bool spent = is_spent(grad);
      const at::Tensor dense = in_order(grad, packed_in);
      out = spent || !dense.is_same(grad) ? dense : empty_in_order(grad, packed_in);
      map(call, dense, {}, 1, out, bits.contiguous());
    }
    if (!is_recording()) return out;
    autograd::edge_list edges = anchors();
    if (edges.empty() && !grad.requires_grad()) return out;
    edges.insert(edges.begin(), autograd::impl::gradient_edge(grad));
    const auto node = make_node<MaskBackward>();
    node->call = call;
    node->set_next_edges(std::move(edges));
    autograd::set_history(out, node);
    node->save(bits, dims);
    announce(node);
    return out;
  }

  at::Tensor apply_mask_in_python(const at::Tensor& grad, const at::Tensor& bits,
                                  const at::Tensor& dims) const {
    variable_list stand_ins;  // Python cannot name an edge, only a tensor that has it.
    for (const auto& edge : is_recording() ? anchors() : autograd::edge_list{}) {
      if (!edge.is_valid()) continue;
      const auto& input = edge.function->input_metadata(edge.input_nr);
      const auto sizes = c10::asIntArrayRefSlow(input.shape_as_dim_vector(), "", 0);
      stand_ins.push_back(allocate(sizes, at::DimVector(sizes.size(), 0), bits,
                                   c10::typeMetaToScalarType(input.dtype())));
      autograd::impl::set_gradient_edge(stand_ins.back(), edge);
    }
    return python::apply_mask(grad, bits, dims, call, stand_ins);
  }
};

bool takes(const at::Tensor& x, const Call& call, const at::Tensor& operand) {
  const bool served = x.is_cpu() ? serves_cpu.load() : serves_cuda.load();
  if (!served || !is_plain(x) || !thread_is_plain() || !kernel_type(x.scalar_type()))
    return false;
  // Python knows which constants overflow which type.
  for (const double constant : {call.a, call.b})
    if (!(std::abs(constant) <= 65504 || std::isinf(constant))) return false;
  const Traits& traits = traits_of(call.formula);
  if (!traits.binary && traits.gate == Gate::kNone) return !operand.defined();
  if (!operand.defined() || !is_plain(operand) || operand.device() != x.device())
    return false;
  if (traits.binary)
    return operand.scalar_type() == x.scalar_type() && operand.sizes() == x.sizes();
  return operand.scalar_type() == at::kBool &&
         at::is_expandable_to(operand.sizes(), x.sizes());
}

bool can_write(const at::Tensor& x, const at::Tensor& other, bool record) {
  return x.is_non_overlapping_and_dense() &&
         (!x.is_inference() || c10::InferenceMode::is_enabled()) &&
         !(other.defined() && other.is_alias_of(x)) &&
         autograd::can_mutate_inplace(x, record) ==
             autograd::can_mutate_inplace_result::success;
}

}  // namespace

void set_write_listener(WriteListener listener) { write_listener = listener; }

void serve(c10::DeviceType device, bool served) {
  (device == c10::kCPU ? serves_cpu : serves_cuda) = served;
}

at::Tensor try_activate(const at::Tensor& x, const Call& call, bool inplace,
                        const at::Tensor& operand) {
  if (!takes(x, call, operand)) return {};
  const Traits& traits = traits_of(call.formula);
  const at::Tensor other = traits.binary ? operand : at::Tensor();
  const bool record = is_recording() &&
                      (x.requires_grad() || (other.defined() && other.requires_grad()));
  if (inplace && !can_write(x, other, record)) return {};
  if (!x.is_non_overlapping_and_dense() &&
      std::ranges::count(x.strides(), int64_t{0}) > 0)
    return {};  // The order of an expanded tensor is not that of its strides.

  Producer producer = record && inplace ? python::spare_producer(x) : nullptr;
  RECORD_FUNCTION(inplace ? "safe_ops::activate_" : "safe_ops::activate",
                  (std::array<c10::IValue, 2>{x, operand}),
                  at::sequence_number::peek());
  decltype(make_node<MaskBackward>()) node;
  if (record) {
    node = make_node<MaskBackward>();
    node->producer = std::move(producer);
    node->set_next_edges(other.defined() ? autograd::collect_next_edges(x, other)
                                         : autograd::collect_next_edges(x));
    node->call = {traits.backward, call.a, 0};
    node->live = node->num_outputs();
    node->inputs_are_anchors = traits.anchored;
  }

  const Order order = order_of(x);
  at::Tensor out, mask;
  const auto run = [&] {
    const at::AutoDispatchBelowADInplaceOrView below;
    if (record || traits.gate != Gate::kNone)
      mask = allocate({ceil_div(x.numel(), 8)}, {1}, x, at::kByte);
    if (traits.gate != Gate::kNone) {
      const auto flags =
          operand.sizes() == x.sizes() ? operand : operand.expand(x.sizes());
      pack(in_order(flags, order), traits.gate == Gate::kBlock, mask);
    }
    const at::Tensor dense = in_order(x, order);
    out = inplace || !dense.is_same(x) ? dense : empty_in_order(x, order);
    map(call, dense, other.defined() ? in_order(other, order) : other, 1, out, mask);
    if (inplace) autograd::impl::bump_version(x);
  };
  const WriteListener listener = inplace ? write_listener.load() : nullptr;
  listener ? listener(x, true, run) : run();

  if (record) {
    if (inplace) {
      autograd::rebase_history(out, node);
    } else {
      autograd::set_history(out, node);
    }
    node->save(mask, order_tensor(order));
    announce(node);
  }
  return out;
}

}  // namespace safe_ops
