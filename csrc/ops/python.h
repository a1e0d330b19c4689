// The rare cases that the C++ node hands to Python. Each takes the GIL itself.
#pragma once

#include <torch/csrc/autograd/function.h>

#include <torch/csrc/autograd/saved_variable.h>

#include "primitives.h"
#include "readers.h"

namespace safe_ops::python {

using Producer = decltype(torch::autograd::Edge::function);

// Gives the node that produced x a copy of x, if it saved x. Returns that node if
// Python has had to look at it.
Producer spare_producer(const at::Tensor& x);

// The backwards, for a gradient that is batched, a subclass, under a dispatch
// mode or itself to be differentiated.
at::Tensor apply_mask(const at::Tensor& grad, const at::Tensor& mask,
                      const at::Tensor& order, const Call& call,
                      const std::vector<at::Tensor>& anchored_to);
at::Tensor clear_filled(const at::Tensor& grad, const at::Tensor& packed,
                        at::IntArrayRef shape);
at::Tensor clear_winners(const at::Tensor& grad, const at::Tensor& index, int64_t dim);
at::Tensor unpool(const at::Tensor& grad, const at::Tensor& packed,
                  const at::Tensor& order, const Window& window,
                  std::array<int64_t, 2> size, bool relu,
                  const std::vector<at::Tensor>& anchored_to);

// The same for the fused batch norm. safe_ops/_ops/norm_gradients.py has the arguments.
std::vector<at::Tensor> norm_gradients(const std::vector<at::Tensor>& tensors,
                                       const std::vector<at::Tensor>& edges,
                                       const NormCall& call);

// Runs an op that is patched.
at::Tensor patched(const char* op, c10::DispatchKeySet keys,
                   std::vector<c10::IValue> arguments);

// judge() of safe_ops/_autograd/readers.py.
void judge(const torch::autograd::SavedVariable& kept, bool may_be_hooked,
           const readers::Overwrite& overwrite);

}  // namespace safe_ops::python
