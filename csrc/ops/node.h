#pragma once

#include "primitives.h"

namespace safe_ops {

// Says whether the node serves tensors of this device type.
void serve(c10::DeviceType device, bool served);

// Runs a formula and records its backward. operand is the second input of a binary
// formula, or the flags of a gated one. This takes the ordinary eager case alone: for
// anything else, bad input included, it writes nothing and returns an undefined tensor,
// and safe_ops/_ops/routing.py decides.
at::Tensor try_activate(const at::Tensor& x, const Call& call, bool inplace,
                        const at::Tensor& operand);

}  // namespace safe_ops
