// The forward of a fused norm, as operators like those of operators.h.
#pragma once

#include "layout.h"
#include "node.h"

namespace safe_ops {

// That of stock's output.
Order norm_order(const at::Tensor& x);
// The forward's call for this input. A batch norm has 0 groups.
NormCall norm_call(const at::Tensor& x, int64_t groups, bool training, double momentum,
                   double eps, Act act, double slope);

// The output, the statistics and the mask, which is empty unless it was asked for.
using NormResults = std::tuple<at::Tensor, at::Tensor, at::Tensor>;
NormResults call_norm_operator(const NormInputs& inputs, const NormCall& call,
                               bool keeps_mask);

// Empty statistics, which stand for a norm that changes nothing, for values of this
// type.
at::Tensor identity_statistics(const at::Tensor& like, at::ScalarType type);

// An activation in the norm's kernels, with no norm. It gives the output and the mask.
std::tuple<at::Tensor, at::Tensor> call_activation_operator(const at::Tensor& x,
                                                            Act act, double slope,
                                                            bool inplace);

// Of a dense CPU tensor.
uint64_t checksum_of(const at::Tensor& t);

}  // namespace safe_ops
