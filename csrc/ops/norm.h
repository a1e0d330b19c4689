// A fused norm's autograd node.
//
// Note [Activations that come later]
//
// A norm that fuse() has marked may not know its activation. It then runs at once, and
// returns an ordinary tensor y. norm_activation.cpp takes it from there:
//
// 1. An activation that receives y computes its own forward. A ReLU or a relative saves
//    a mask from the very values that it gets. A smooth one saves nothing, and so needs
//    a checksum to show that y is still what the norm would compute again.
// 2. Its node has one edge, to the norm's node, as in stock.
// 3. In backward it does no work. It leaves its gradient and its mask with the norm's
//    node, which runs next and applies both in its own kernels. That node adds the
//    shares of any other users of y, which is right since backward is linear.
// 4. If anything could see the gradient of y, such as a hook or autograd.grad(loss, y),
//    the activation computes that gradient and sends it along its edge.
//
// For example, in `F.relu(norm(x))` the ReLU saves a mask. Backward calls its node,
// which passes on nothing, and then the norm's, which reads x, the gradient and the
// mask.
#pragma once

#include "backward.h"

namespace safe_ops {

// A gradient, and the activation that it has yet to go back through.
struct Share {
  at::Tensor grad, mask, order;  // Without a mask, the slope is found from the input.
  Act act;
  double slope;
};

// What a norm has saved. Only the statistics are always defined.
struct SavedNorm {
  at::Tensor statistics, x, weight, order;
  bool trains = false;
  double eps = 0;
  int64_t group = 1;
  autograd::Edge bias;  // Its values are in the statistics.
};

// These are in norm_gradients.cpp. Each runs the kernels if it can, and else stock's
// ops, which can be differentiated, batched and traced.

// The gradient of the activation's input.
at::Tensor gated(const Share& share, const SavedNorm& norm,
                 const autograd::edge_list& anchors);
// Those of the input, the weight, the bias and the residual.
void norm_gradients(const Share& share, const SavedNorm& norm,
                    const autograd::edge_list& anchors, at::ScalarType parameter_type,
                    Backward::Wanted wanted, autograd::variable_list& results);

// Watches what stock's activation would have saved.
void watch_as_stock(readers::Watch& watch, Act act, bool inplace, const at::Tensor& x,
                    const at::Tensor& out);

class NormBackward final : public Backward {
 public:
  enum Edge { kInput, kWeight, kBias, kResidual };
  enum Kept { kKeptStatistics, kKeptInput, kKeptWeight, kKeptMask, kKeptOrder };

  NormCall call{};
  at::ScalarType parameter_type{};
  std::shared_ptr<NormLayer> layer;  // Set if an activation may come later.
  std::optional<uint64_t> checksum;  // Of the output, if that activation may be smooth.

  std::string name() const override {
    return call.is_batch_norm() ? "SafeBatchNormActBackward"
                                : "SafeGroupNormActBackward";
  }
  autograd::variable_list apply(autograd::variable_list&& grads) override;

  // For the activation's node, in backward.
  bool is_gradient_unseen();
  void leave(Share share);
  Tensors lend();

  SavedNorm saved(at::ArrayRef<at::Tensor> kept) const;
  NodePointer blank() const override;

 private:
  std::vector<int64_t> settings() const override;
  void gradients(const at::Tensor& grad, const Tensors& kept, Wanted wanted,
                 autograd::variable_list& results) const override;

  // What waits for this node, by the number of its backward. A checkpoint lets each
  // saved tensor be unpacked only once.
  struct Waiting {
    std::vector<Share> shares;
    Tensors kept;
  };
  std::map<int, Waiting> waiting_;
};

}  // namespace safe_ops
