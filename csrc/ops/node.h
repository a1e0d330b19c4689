#pragma once

#include <c10/util/FunctionRef.h>

#include "primitives.h"

namespace safe_ops {

// Says whether the node serves tensors of this device type.
void serve(c10::DeviceType device, bool served);

// The node's writes pass no dispatcher, so the guards hear of them through this:
// around_write() of csrc/saved/listener.h.
using WriteListener = void (*)(const at::Tensor&, bool, c10::function_ref<void()>);
void set_write_listener(WriteListener listener);

// Runs a formula and records its backward. operand is the second input of a binary
// formula, or the flags of a gated one. This takes the ordinary eager case alone: for
// anything else, bad input included, it writes nothing and returns an undefined tensor,
// and safe_ops/_ops/routing.py decides.
at::Tensor try_activate(const at::Tensor& x, const Call& call, bool inplace,
                        const at::Tensor& operand);

}  // namespace safe_ops
