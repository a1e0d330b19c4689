#include "patch.h"

#include <ATen/ops/_adaptive_avg_pool2d_ops.h>
#include <ATen/ops/_adaptive_avg_pool3d_ops.h>
#include <ATen/ops/avg_pool2d_ops.h>
#include <ATen/ops/avg_pool3d_ops.h>
#include <ATen/ops/batch_norm_ops.h>
#include <ATen/ops/convolution_ops.h>
#include <ATen/ops/dropout_ops.h>
#include <ATen/ops/hardtanh_ops.h>
#include <ATen/ops/leaky_relu_ops.h>
#include <ATen/ops/masked_fill_ops.h>
#include <ATen/ops/max_pool1d_ops.h>
#include <ATen/ops/max_pool2d_ops.h>
#include <ATen/ops/reflection_pad1d_ops.h>
#include <ATen/ops/reflection_pad2d_ops.h>
#include <ATen/ops/reflection_pad3d_ops.h>
#include <ATen/ops/relu_ops.h>
#include <ATen/ops/threshold_ops.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include "../torch_assumptions.h"
#include "node.h"
#include "python.h"

namespace safe_ops::patch {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
namespace ops = at::_ops;

std::atomic<uint64_t> everywhere{0};
thread_local std::optional<uint64_t> on_this_thread;

// NaN for anything else, which no kernel of ours takes.
double number(const at::Scalar& value) {
  return value.isSymbolic() || value.isComplex() ? NAN : value.toDouble();
}

template <class Formula>
at::Tensor masked(bool inplace, const at::Tensor& x, const at::Scalar& a = 0,
                  const at::Tensor& flags = {}) {
  if (inplace && may_be_saved(x)) return {};
  return try_activate(x, {Formulas::code<Formula>(), number(a), 0}, inplace, flags);
}

// Stock's result and its gradient are contiguous, whatever the input's layout.
at::Tensor filled(bool inplace, const at::Tensor& x, const at::Tensor& mask,
                  const at::Scalar& value) {
  return is_ordinary(x) && x.is_contiguous()
             ? masked<MaskedFill>(inplace, x, value, mask)
             : at::Tensor();
}

template <class Op>
const char* full_name() {
  static const std::string name =
      c10::toString(c10::OperatorName(Op::name, Op::overload_name));
  return name.c_str();
}

template <class Op, class Signature = typename Op::schema>
struct Kernel;

template <class Op, class Result, class Self, class... Args>
struct Kernel<Op, Result(Self, Args...)> {
  template <class... Ops>
  static constexpr bool kIsOneOf = (std::is_same_v<Op, Ops> || ...);
  static constexpr bool kInPlace = std::is_reference_v<Result>;
  static inline uint64_t bit = 0;

  static constexpr bool kIsActivation =
      kIsOneOf<ops::relu, ops::relu_, ops::leaky_relu, ops::leaky_relu_, ops::hardtanh,
               ops::hardtanh_, ops::threshold, ops::threshold_>;

  // Undefined where Python must decide.
  static at::Tensor natively(const at::Tensor& x, Args... args) {
    if constexpr (kIsOneOf<ops::relu, ops::relu_>) return masked<Relu>(kInPlace, x);
    if constexpr (kIsOneOf<ops::leaky_relu, ops::leaky_relu_>)
      return masked<LeakyRelu>(kInPlace, x, args...);
    if constexpr (kIsOneOf<ops::masked_fill_Scalar, ops::masked_fill__Scalar>)
      return filled(kInPlace, x, args...);
    return {};
  }

  // After a norm that fuse() has marked, an activation saves a mask even if it is not
  // patched. Only Python knows what a checkpoint's first run chose.
  static at::Tensor after_norm(const at::Tensor& x, Args... args) {
    at::Tensor out;
    if constexpr (kIsActivation) {
      if (!follows_marked_norm(x)) return out;
      if (torch::autograd::get_current_graph_task_id() < 0) out = natively(x, args...);
      if (!out.defined()) out = python::after_norm(full_name<Op>(), {x, args...});
    }
    return out;
  }

  static Result result(Self x, at::Tensor out) {
    if constexpr (kInPlace) {
      return x;
    } else {
      return out;
    }
  }

  static Result call(DispatchKeySet keys, Self x, Args... args) {
    const bool is_on = on_this_thread.value_or(everywhere.load()) & bit;
    // Only these two save their input for the sake of another argument.
    const bool saves = kIsOneOf<ops::convolution, ops::batch_norm> || x.requires_grad();
    at::Tensor out;
    if (saves && c10::GradMode::is_enabled() &&
        !c10::impl::tls_is_dispatch_key_included(DispatchKey::Tracer)) {
      out = is_on ? natively(x, args...) : after_norm(x, args...);
      if (is_on && !out.defined())
        out = python::patched(full_name<Op>(), keys, {x, args...});
    }
    if (!out.defined()) return Op::redispatch(keys_of_stock(keys), x, args...);
    return result(x, std::move(out));
  }

  static uint64_t install(int place) {
    bit = uint64_t{1} << place;
    // Never destroyed, since the dispatcher may be gone first at exit.
    auto* library = new torch::Library(torch::Library::IMPL, "aten", std::nullopt,
                                       __FILE__, __LINE__);
    for (const auto key : {DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA})
      library->impl(full_name<Op>(), torch::dispatch(key, TORCH_FN(call)));
    return bit;
  }
};

template <class... Ops>
uint64_t install_among(const std::string& name) {
  static_assert(sizeof...(Ops) <= 64);
  uint64_t bit = 0;
  int place = 0;
  ((name == full_name<Ops>() ? bit = Kernel<Ops>::install(place) : 0, ++place), ...);
  TORCH_CHECK(bit, "safe_ops: no kernel patches ", name);
  return bit;
}

}  // namespace

uint64_t install(const std::string& op) {
  return install_among<
      ops::relu, ops::relu_, ops::leaky_relu, ops::leaky_relu_, ops::hardtanh,
      ops::hardtanh_, ops::threshold, ops::threshold_, ops::dropout, ops::dropout_,
      ops::max_pool1d, ops::max_pool2d, ops::avg_pool2d, ops::avg_pool3d,
      ops::_adaptive_avg_pool2d, ops::_adaptive_avg_pool3d, ops::reflection_pad1d,
      ops::reflection_pad2d, ops::reflection_pad3d, ops::convolution, ops::batch_norm,
      ops::masked_fill_Scalar, ops::masked_fill__Scalar>("aten::" + op);
}

void set_everywhere(uint64_t bits) { everywhere = bits; }

void set_on_this_thread(std::optional<uint64_t> bits) { on_this_thread = bits; }

}  // namespace safe_ops::patch
