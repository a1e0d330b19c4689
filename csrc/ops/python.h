// The calls into Python, all from places that no Python caller stands above: the
// dispatcher and autograd's engine. Each takes the GIL itself.
#pragma once

#include <torch/csrc/autograd/saved_variable.h>

#include "readers.h"

namespace safe_ops::python {

// Runs an op that is patched.
at::Tensor patched(const char* op, c10::DispatchKeySet keys,
                   std::vector<c10::IValue> arguments);

// Runs an activation of a marked norm's output, or gives an undefined tensor.
at::Tensor after_norm(const char* op, std::vector<c10::IValue> arguments);

// judge() of safe_ops/_autograd/readers.py.
void judge(const torch::autograd::SavedVariable& kept,
           const readers::Overwrite& overwrite);

}  // namespace safe_ops::python
