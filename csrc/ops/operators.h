// The forward kernels, as operators. Their schemas say what is read and written, so the
// guards and recompute() hear of them as they do of stock's ops. One that works in
// place moves the version itself.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "primitives.h"

namespace safe_ops {

template <class Kernel>
void define_operator(const std::string& schema, Kernel* kernel) {
  // Never destroyed, since the dispatcher may be gone first at exit.
  auto& library = *new torch::Library(torch::Library::FRAGMENT, "safe_ops",
                                      std::nullopt, __FILE__, __LINE__);
  library.def(schema.c_str());
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA})
    library.impl(schema.substr(0, schema.find('(')).c_str(),
                 torch::dispatch(key, kernel));
}

template <class Kernel>
auto find_operator(const char* name, const char* overload = "") {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, overload).typed<Kernel>();
}

inline std::optional<at::Tensor> if_defined(const at::Tensor& t) {
  return t.defined() ? std::optional(t) : std::nullopt;
}

void define_operators();

// Runs a formula into result, which is dense and may be x. gate is a packed mask in the
// order of result. It gives the mask of the bits that the formula sets, if asked to.
at::Tensor call_map(const Call& call, const at::Tensor& x, const at::Tensor& other,
                    const at::Tensor& gate, const at::Tensor& result, bool keeps_mask);

// Writes ones into a dense tensor, after zeros if it clears.
void call_put_ones(const at::Tensor& x, const at::Tensor& winners, int64_t dim,
                   bool clears);

}  // namespace safe_ops
