// What the ops of node.h share: their node, and writing in place.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include <bitset>

#include "layout.h"
#include "node.h"
#include "readers.h"

namespace safe_ops {

namespace autograd = torch::autograd;
using NodePointer = decltype(autograd::Edge::function);

bool is_plain(const at::Tensor& t);
bool is_recording();
// Nothing else can see this gradient, so the result may take its memory.
bool is_spent(const at::Tensor& grad);
// The order of an expanded tensor is not that of its strides.
bool is_expanded(const at::Tensor& x);
bool can_write(const at::Tensor& x, const at::Tensor& other, bool record);

// While this lives, ops run below autograd, and no transform, tracer or mode sees them.
struct Unseen : c10::impl::ForceDispatchKeyGuard {
  Unseen()
      : ForceDispatchKeyGuard(c10::default_included_set,
                              c10::default_excluded_set |
                                  c10::autograd_dispatch_keyset_with_ADInplaceOrView) {}
};

at::Tensor order_tensor(const Order& order);
Order read_order(const at::Tensor& saved, int64_t dim);

// torch 2.13 moved nodes from shared_ptr to intrusive_ptr.
template <class N>
auto make_node() {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, N>) {
    return c10::make_intrusive<N>();
  } else {
    return std::shared_ptr<N>(new N(), [](auto* node) { deleteNode(node); });
  }
}

// Zeros, in no more memory than one of them takes, with the history of this edge.
at::Tensor zeros_with(const autograd::Edge& edge, const at::Tensor& like);
// In stock, an activation's gradient depends on its input, with derivative zero.
at::Tensor anchored(const at::Tensor& grad, const autograd::edge_list& anchors,
                    const at::Tensor& like);

// Watches whichever of these tensors stock's op would have saved.
void watch_as_stock(readers::Watch& watch, int formula, bool inplace,
                    const at::Tensor& x, const at::Tensor& out,
                    const at::Tensor& operand);

// A node with one output, which keeps a few tensors. Any of them may be undefined.
class Backward : public autograd::Node {
 public:
  using Tensors = c10::SmallVector<at::Tensor, 5>;
  using Wanted = std::bitset<8>;  // By edge.

  ~Backward() override;
  void release_variables() override;
  autograd::variable_list apply(autograd::variable_list&& grads) override;
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override;
  autograd::variable_list apply_with_saved(
      const autograd::variable_list& grads,
      torch::dynamo::autograd::SwapSavedVariables& saved) override;

  // Makes this node the history of out, and saves what it needs.
  static void attach(const NodePointer& node, const at::Tensor& out, bool inplace,
                     const Tensors& kept);

  readers::Watch watch;

 protected:
  // All that gradients() reads of the node, and a like node that is in no graph.
  virtual std::vector<int64_t> settings() const = 0;
  virtual NodePointer blank() const = 0;

  // Fills in the results that are wanted.
  virtual void gradients(const at::Tensor& grad, const Tensors& kept, Wanted wanted,
                         autograd::variable_list& results) const = 0;

 private:
  // The node that made the input of an op in place, which Python may have seen. Such a
  // node is freed by recursion, and a long chain would overflow the stack. So this one
  // frees it in a loop.
  NodePointer producer_;
  c10::SmallVector<autograd::SavedVariable, 2> kept_;
};

// A backward that is linear in the gradient. The first `live` edges get its result. Any
// others get zeros: they are the anchors that keep an activation's input in the graph
// of its gradient, as in stock. It keeps two tensors, of which the second is an order.
class LinearBackward : public Backward {
 public:
  size_t live = 1;
  bool inputs_are_anchors = false;

 protected:
  // The result for a plain gradient, or undefined to leave it to the next.
  virtual at::Tensor pull(const at::Tensor& grad, const at::Tensor& kept,
                          const at::Tensor& order) const = 0;
  // The same in stock's ops, which can be differentiated, batched and traced.
  virtual at::Tensor pull_with_stock_ops(const at::Tensor& grad, const at::Tensor& kept,
                                         const at::Tensor& order) const = 0;

  autograd::edge_list anchors() const;

 private:
  void gradients(const at::Tensor& grad, const Tensors& kept, Wanted wanted,
                 autograd::variable_list& results) const final;
};

}  // namespace safe_ops
