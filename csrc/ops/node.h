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
// The same, but a dispatch mode may be active. The norms and pooling have no Python
// twin that saves the same tensors, as a checkpoint needs, so they stay on.
bool is_served_under_modes(const at::Tensor& x);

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
// one. If stock's op would save another tensor in the operand's place, give that too.
at::Tensor try_activate(const at::Tensor& x, const Call& call, bool inplace,
                        const at::Tensor& operand, const at::Tensor* saved = nullptr);

// Stock's fused dropout, with its flags packed for backward.
at::Tensor try_native_dropout(const at::Tensor& x, double p);

at::Tensor try_scatter(const at::Tensor& x, int64_t dim, const at::Tensor& index,
                       int64_t k, bool hard, bool inplace);

at::Tensor try_max_pool(const at::Tensor& x, const Window& window, bool ceil_mode,
                        bool relu);

// Any tensor but x may be undefined.
struct NormInputs {
  at::Tensor x, weight, bias, residual, mean, var, addend;
};
// The op of stock's that a fused norm stands for. It decides which tensors backward
// checks, and the strides of the result.
enum class NormKind { kBatch, kFrozen, kGroup, kInstance };
// fused_norm() in safe_ops/_ops/norm.py says what these mean.
struct NormOptions {
  NormKind kind;
  int64_t groups;
  double momentum, eps;
  Call act;
  bool training, inplace, is_marked, saves_exactly, keeps_layout;
};
at::Tensor try_norm(NormInputs inputs, const NormOptions& options);
// Whether x is the output of a norm that fuse() has marked, or a sum with one.
bool follows_marked_norm(const at::Tensor& x);
void define_norm_operators();

}  // namespace safe_ops
