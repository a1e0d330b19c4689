// Masks that broadcast. fill.cpp is the C++ twin of safe_ops/_ops/fill.py.
#pragma once

#include "backward.h"

namespace safe_ops {

// The packed mask of flags that broadcast to these sizes.
at::Tensor spread_mask(const at::Tensor& flags, bool invert, at::IntArrayRef sizes,
                       const Order& order);

// The caller's flags without their repeats, if masked_fill should keep those and not
// the mask of their broadcast.
at::Tensor flags_to_keep(const at::Tensor& x, const at::Tensor& flags);
// What it then saves, and its node.
at::Tensor folded(const at::Tensor& flags);
NodePointer fill_backward(at::IntArrayRef shape);

}  // namespace safe_ops
