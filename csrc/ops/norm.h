// What a fused norm's node hands to its backward.
#pragma once

#include "backward.h"

namespace safe_ops {

enum NormEdge { kInputEdge, kWeightEdge, kBiasEdge, kResidualEdge, kAddendEdge };

// Only the statistics are always defined. Without a mask, the slope is found from x.
struct SavedNorm {
  const NormCall& call;
  at::ScalarType parameter_type;
  at::Tensor statistics, x, weight, mask, order;
  const autograd::edge_list& edges;  // By NormEdge. A blank node has none.

  bool trains() const { return call.source == Source::kBatch; }
};

// It runs the kernels if it can, and else stock's ops, which can be differentiated,
// batched and traced.
void norm_gradients(const at::Tensor& grad, const SavedNorm& norm,
                    Backward::Wanted wanted, autograd::variable_list& results);

}  // namespace safe_ops
