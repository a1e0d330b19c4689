// An activation of a fused norm's output. See Note [Activations that come later] in
// norm.h.
#include <bit>

#include "norm.h"
#include "norm_operators.h"

namespace safe_ops {
namespace {

NormBackward* as_open_norm(const NodePointer& pointer) {
  autograd::Node* node = pointer.get();
  if (!node || typeid(*node) != typeid(NormBackward)) return nullptr;
  auto* norm = static_cast<NormBackward*>(node);
  return norm->layer ? norm : nullptr;
}

// A residual may have been added. The activation then only saves a mask, so that its
// output may be overwritten like that of any other in a fused model.
bool follows_a_norm(const autograd::Node& node) {
  return node.num_outputs() <= 2 && std::ranges::any_of(node.next_edges(), as_open_norm,
                                                        &autograd::Edge::function);
}

// It keeps an order, and then a mask unless the activation is smooth.
struct ActivationBackward final : Backward {
  Act act{};
  double slope = 0;
  // The node of its input, if that is a norm's. The edge owns it, since a second owner
  // would make a long graph be freed by recursion. A blank node has no edge.
  NormBackward* norm = nullptr;
  NodePointer blank_norm;

  std::string name() const override { return "SafeNormActivationBackward"; }
  std::vector<int64_t> settings() const override {
    std::vector<int64_t> all{int(act), std::bit_cast<int64_t>(slope)};
    if (!lender()) return all;
    all.push_back(int(norm->call.source));
    all.push_back(std::bit_cast<int64_t>(norm->call.eps));
    all.push_back(norm->call.group);
    return all;
  }
  NodePointer blank() const override {
    const auto node = make_node<ActivationBackward>();
    node->act = act;
    node->slope = slope;
    if (lender()) node->blank_norm = norm->blank();
    node->norm = static_cast<NormBackward*>(node->blank_norm.get());
    return node;
  }
  Backward* lender() const override { return is_smooth(act) ? norm : nullptr; }

  autograd::variable_list apply(autograd::variable_list&& grads) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    autograd::variable_list results(1);
    at::Tensor grad = std::move(grads[0]);
    if (!grad.defined()) return results;
    Tensors kept = unpacked();
    if (norm && post_hooks().empty() && stream() == norm->stream() &&
        norm->is_gradient_unseen()) {
      norm->leave({std::move(grad), kept[1], kept[0], act, slope});
      return results;
    }
    if (lender()) kept.append(norm->lend());
    results[0] = pull({std::move(grad), kept[1], kept[0], act, slope}, kept);
    return results;
  }

  void gradients(const at::Tensor& grad, const Tensors& kept, Wanted,
                 autograd::variable_list& results) const override {
    results[0] = pull({grad, kept[1], kept[0], act, slope}, kept);
  }

  at::Tensor pull(const Share& share, const Tensors& kept) const {
    if (lender()) return gated(share, norm->saved(at::TensorList(kept).slice(2)), {});
    const at::Tensor statistics =
        identity_statistics(share.mask, share.grad.scalar_type());
    return gated(share, {statistics}, next_edges());
  }
};

bool takes(const at::Tensor& y, double slope, bool inplace) {
  return is_norm_served(y) && y.dim() >= 2 && y.numel() && is_settled(y) &&
         is_in_order(y, norm_order(y)) && std::abs(slope) <= 65504 &&
         (!inplace || can_write(y, {}, true));
}

}  // namespace

at::Tensor try_after_norm(const at::Tensor& y, Act act, double slope, bool inplace) {
  // Asking a view for its node could build one, or raise.
  const NodePointer maker = y.is_view() ? nullptr : y.grad_fn();
  NormBackward* norm = as_open_norm(maker);
  if (!norm && !(maker && !is_smooth(act) && follows_a_norm(*maker))) return {};
  if (!is_recording() || !takes(y, slope, inplace)) return {};
  // After `y.data = other`, only autograd's engine can fit the gradient to its node.
  const auto& made = maker->input_metadata(y.output_nr());
  if (made.dtype() != y.dtype() || !made.is_same_shape(y)) return {};
  if (is_smooth(act) &&
      !(norm->checksum && y.is_cpu() && norm->checksum == checksum_of(y)))
    return {};
  if (norm) {
    NormLayer& layer = *norm->layer;
    (is_smooth(act) ? layer.fed_smooth : layer.fed_other) = true;
    layer.activated = true;
  }

  const auto node = make_node<ActivationBackward>();
  node->act = act;
  node->slope = slope;
  node->norm = norm;
  node->set_next_edges(autograd::collect_next_edges(y));
  at::Tensor out, mask;
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    std::tie(out, mask) = call_activation_operator(y, act, slope, inplace);
  }
  Backward::attach(node, out, inplace,
                   {order_tensor(norm_order(y)), is_smooth(act) ? at::Tensor() : mask});
  watch_as_stock(node->watch, act, inplace, y, out);
  return out;
}

}  // namespace safe_ops
