// The forward of the fused batch norm, as operators. Their schemas tell dispatch modes
// and the guards what is read and written.
#pragma once

#include "layout.h"
#include "node.h"

namespace safe_ops {

// That of stock's output.
Order norm_order(const at::Tensor& x);

// The output, the statistics and the mask, which is empty unless it was asked for.
using NormResults = std::tuple<at::Tensor, at::Tensor, at::Tensor>;
NormResults call_norm_operator(const NormInputs& inputs, const NormCall& call,
                               bool keeps_mask);

}  // namespace safe_ops
