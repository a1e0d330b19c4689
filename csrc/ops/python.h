// The rare cases that the C++ node hands to Python. Each takes the GIL itself.
#pragma once

#include <torch/csrc/autograd/function.h>

#include "primitives.h"

namespace safe_ops::python {

using Producer = decltype(torch::autograd::Edge::function);

// Gives the node that produced x a copy of x, if it saved x. Returns that node if
// Python has had to look at it.
Producer spare_producer(const at::Tensor& x);

// The three backwards, for a gradient that is batched, a subclass, under a dispatch
// mode or itself to be differentiated.
at::Tensor apply_mask(const at::Tensor& grad, const at::Tensor& mask,
                      const at::Tensor& order, const Call& call,
                      const std::vector<at::Tensor>& anchored_to);
at::Tensor clear_winners(const at::Tensor& grad, const at::Tensor& index, int64_t dim);
at::Tensor unpool(const at::Tensor& grad, const at::Tensor& packed,
                  const at::Tensor& order, const Window& window,
                  std::array<int64_t, 2> size, bool relu,
                  const std::vector<at::Tensor>& anchored_to);

// A patched op that the node declined. Undefined where the stock op should run.
at::Tensor intercept(const at::Tensor& x, const Call& call, bool inplace);

}  // namespace safe_ops::python
