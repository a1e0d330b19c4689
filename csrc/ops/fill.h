// Masks that broadcast. fill.cpp is the C++ twin of safe_ops/_ops/fill.py.
#pragma once

#include "backward.h"

namespace safe_ops {

// The packed mask of flags that broadcast to these sizes. If folded is given, it gets a
// bit for each of the flags without their repeats, set where the flag is false.
at::Tensor spread_mask(const at::Tensor& flags, bool invert, at::IntArrayRef sizes,
                       const Order& order, const at::Tensor& folded = {});

// The caller's flags without their repeats, if masked_fill should keep those and not
// the mask of their broadcast.
at::Tensor flags_to_keep(const at::Tensor& x, const at::Tensor& flags);
// The node that then saves them, folded.
NodePointer fill_backward(at::IntArrayRef shape);

}  // namespace safe_ops
