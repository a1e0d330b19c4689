#include "patch.h"

#include <ATen/ops/leaky_relu_ops.h>
#include <ATen/ops/relu_ops.h>
#include <torch/library.h>

#include <map>

#include "node.h"
#include "python.h"

namespace safe_ops {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

// The override takes AutogradCPU and AutogradCUDA, so stock's kernel is still to be
// found under AutogradOther.
DispatchKeySet stock(DispatchKeySet keys) {
  return (keys & c10::after_autograd_keyset).add(DispatchKey::AutogradOther);
}

template <class F>
at::Tensor masked(const at::Tensor& x, const at::Scalar& a, bool inplace) {
  if (!c10::GradMode::is_enabled() || !x.requires_grad() || a.isSymbolic() ||
      a.isComplex())
    return {};
  const Call call{Formulas::code<F>(), a.toDouble(), 0};
  const at::Tensor out = try_activate(x, call, inplace, {});
  return out.defined() ? out : python::intercept(x, call, inplace);
}

at::Tensor relu(DispatchKeySet keys, const at::Tensor& x) {
  const at::Tensor out = masked<Relu>(x, 0, false);
  return out.defined() ? out : at::_ops::relu::redispatch(stock(keys), x);
}

at::Tensor& relu_(DispatchKeySet keys, at::Tensor& x) {
  if (masked<Relu>(x, 0, true).defined()) return x;
  return at::_ops::relu_::redispatch(stock(keys), x);
}

at::Tensor leaky_relu(DispatchKeySet keys, const at::Tensor& x,
                      const at::Scalar& slope) {
  const at::Tensor out = masked<LeakyRelu>(x, slope, false);
  return out.defined() ? out : at::_ops::leaky_relu::redispatch(stock(keys), x, slope);
}

at::Tensor& leaky_relu_(DispatchKeySet keys, at::Tensor& x, const at::Scalar& slope) {
  if (masked<LeakyRelu>(x, slope, true).defined()) return x;
  return at::_ops::leaky_relu_::redispatch(stock(keys), x, slope);
}

}  // namespace

void set_patched(const std::string& name, bool patched) {
  // Never destroyed, since the dispatcher may be gone first at exit.
  static auto& libraries = *new std::map<std::string, torch::Library>;
  TORCH_CHECK(name == "relu" || name == "leaky_relu", "no native override for ", name);
  libraries.erase(name);
  if (!patched) return;
  torch::Library library(torch::Library::IMPL, "aten", std::nullopt, __FILE__,
                         __LINE__);
  for (const auto key : {DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA}) {
    if (name == "relu") {
      library.impl("relu", torch::dispatch(key, TORCH_FN(relu)));
      library.impl("relu_", torch::dispatch(key, TORCH_FN(relu_)));
    } else {
      library.impl("leaky_relu", torch::dispatch(key, TORCH_FN(leaky_relu)));
      library.impl("leaky_relu_", torch::dispatch(key, TORCH_FN(leaky_relu_)));
    }
  }
  libraries.emplace(name, std::move(library));
}

}  // namespace safe_ops
