// The ops, each with an autograd node in C++, which small tensors need to match stock's
// speed. They take the ordinary eager case alone: for anything else, bad input
// included, they write nothing and return an undefined tensor, and
// safe_ops/_ops/routing.py decides.
#pragma once

#include "primitives.h"

namespace safe_ops {

// Says whether tensors on this device are served.
void serve(c10::Device device, bool served);
// Whether this is a float tensor on such a device, in an ordinary eager call.
bool is_served(const at::Tensor& x);

// Whether the node that made x may have saved it. If so, Python must hand that node a
// copy before it asks for an op in place.
bool may_be_saved(const at::Tensor& x);
// Only Python can see what a type of node saves, so it says that once it has looked.
void describe_producer(const at::Tensor& x, bool saves, bool saves_result);

// The fused norms' kernels are checked apart.
void serve_norms(c10::Device device, bool served);
bool is_norm_served(const at::Tensor& x);

// Hands over the last fields of a row of safe_ops/_kernels/formulas.py.
void describe_stock(std::string_view formula, std::optional<std::string> saves,
                    std::optional<std::string> saves_in_place, std::string_view result,
                    bool follows_grad);

// Runs a formula. operand is the second input of a binary one, or the flags of a gated
// one. If stock's op would save another tensor in the operand's place, that is given
// too.
at::Tensor try_activate(const at::Tensor& x, const Call& call, bool inplace,
                        const at::Tensor& operand, const at::Tensor* saved = nullptr);

at::Tensor try_scatter(const at::Tensor& x, int64_t dim, const at::Tensor& index,
                       int64_t k, bool hard, bool inplace);

at::Tensor try_max_pool(const at::Tensor& x, const Window& window, bool ceil_mode,
                        bool relu);

// Any tensor but x may be undefined.
struct NormInputs {
  at::Tensor x, weight, bias, residual, mean, var;
  int64_t groups =
      0;  // For a group norm. It then trains, and has no running statistics.
};
// What has become of the outputs of one layer that fuse() has marked.
struct NormLayer {
  std::atomic<bool> ran, activated;  // For memory_report().
  // A checksum costs a pass, so it is given up for good once an output has gone
  // elsewhere, unless one has gone to a smooth activation. A checkpoint's second run
  // then chooses as its first did.
  std::atomic<bool> fed_smooth, fed_other;
  bool may_feed_smooth() const { return fed_smooth || !fed_other; }
};
// With a layer and no activation, the activation may come later, through the next.
at::Tensor try_norm(NormInputs inputs, bool training, double momentum, double eps,
                    std::string_view activation, double slope, bool inplace,
                    const std::shared_ptr<NormLayer>& layer);
at::Tensor try_after_norm(const at::Tensor& y, Act act, double slope, bool inplace);
void define_norm_operators();

}  // namespace safe_ops
