// The forward of a fused norm, as operators like those of operators.h.
#pragma once

#include "layout.h"
#include "node.h"

namespace safe_ops {

// That of stock's output.
Order norm_order(const at::Tensor& x);
// The forward's call for this input. A batch norm has 0 groups.
NormCall norm_call(const at::Tensor& x, int64_t groups, bool training, double momentum,
                   double eps, const Call& act);

// The output, the statistics and the mask, which is empty unless it was asked for.
using NormResults = std::tuple<at::Tensor, at::Tensor, at::Tensor>;
NormResults call_norm_operator(const NormInputs& inputs, const NormCall& call,
                               int64_t groups, bool keeps_mask);

}  // namespace safe_ops
