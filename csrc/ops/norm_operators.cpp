#include "norm_operators.h"

#include <ATen/OpMathType.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "../hash.h"
#include "backward.h"
#include "cpu_launch.h"

namespace safe_ops {
namespace {

using Optional = std::optional<at::Tensor>;

NormResults fused_batch_norm(const at::Tensor& x, const Optional& weight,
                             const Optional& bias, const Optional& mean,
                             const Optional& var, bool training, double momentum,
                             double eps, std::string_view activation, double slope,
                             const Optional& residual, bool keeps_mask) {
  TORCH_CHECK(x.dim() >= 2 && (!residual || residual->sizes() == x.sizes()),
              "safe_ops: cannot normalise a tensor of shape ", x.sizes());
  const Order order = norm_order(x);
  const NormCall call{lines_in(x.sizes(), 1, order),
                      act_named(activation),
                      training ? Source::kBatch : Source::kRunning,
                      slope,
                      momentum,
                      eps};
  const int64_t channels = x.size(1);
  const at::Tensor none,
      mask = allocate({keeps_mask ? call.mask_bytes() : 0}, {1}, x, at::kByte);
  const NormTensors t{.x = in_order(x, order),
                      .statistics = allocate({kStatistics, channels}, {channels, 1}, x,
                                             at::toOpMathType(x.scalar_type())),
                      .other = residual ? in_order(*residual, order) : none,
                      .weight = weight.value_or(none),
                      .bias = bias.value_or(none),
                      .mean = mean.value_or(none),
                      .var = var.value_or(none),
                      .out = empty_in_order(x, order),
                      .mask = keeps_mask ? mask : none};
  norm(call, t);
  return {t.out, t.statistics, mask};
}

NormResults without_update(const at::Tensor& x, const Optional& weight,
                           const Optional& bias, const Optional& mean,
                           const Optional& var, bool training, double momentum,
                           double eps, std::string_view activation, double slope,
                           const Optional& residual, bool keeps_mask) {
  TORCH_CHECK(!training || !(mean || var), "safe_ops: this overload updates nothing");
  return fused_batch_norm(x, weight, bias, mean, var, training, momentum, eps,
                          activation, slope, residual, keeps_mask);
}

using Activated = std::tuple<at::Tensor, at::Tensor>;

Activated norm_activation(const at::Tensor& x, std::string_view name, double slope) {
  const Act act = act_named(name);
  return activate_alone(x, act, slope, false, !is_smooth(act));
}

at::Tensor norm_activation_(const at::Tensor& x, std::string_view name, double slope) {
  const Act act = act_named(name);
  const auto [out, mask] = activate_alone(x, act, slope, true, !is_smooth(act));
  if (!out.is_same(x)) x.copy_(out);
  return mask;
}

Optional if_defined(const at::Tensor& t) {
  return t.defined() ? Optional(t) : std::nullopt;
}

}  // namespace

Order norm_order(const at::Tensor& x) {
  using at::MemoryFormat;
  Order order = usual_order(x.dim());
  if (!x.is_contiguous() && (x.is_contiguous(MemoryFormat::ChannelsLast) ||
                             x.is_contiguous(MemoryFormat::ChannelsLast3d) ||
                             x.suggest_memory_format() != MemoryFormat::Contiguous))
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

// As in stock, an update of the running statistics does not move their versions.
void define_norm_operators() {
  // Never destroyed, since the dispatcher may be gone first at exit.
  auto& library = *new torch::Library(torch::Library::FRAGMENT, "safe_ops",
                                      std::nullopt, __FILE__, __LINE__);
  const auto define = [&](const std::string& name, const char* statistics,
                          auto kernel) {
    library.def((name + "(Tensor input, Tensor? weight, Tensor? bias, " + statistics +
                 ", bool training, float momentum, float eps, str activation, "
                 "float negative_slope, Tensor? residual, bool keeps_mask) -> (Tensor, "
                 "Tensor, Tensor)")
                    .c_str());
    for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA})
      library.impl(name.c_str(), torch::dispatch(key, kernel));
  };
  define("fused_batch_norm", "Tensor? mean, Tensor? var", without_update);
  define("fused_batch_norm.update", "Tensor(a!)? running_mean, Tensor(b!)? running_var",
         fused_batch_norm);
  library.def(
      "norm_activation(Tensor input, str activation, float negative_slope) -> (Tensor, "
      "Tensor)");
  library.def(
      "norm_activation_(Tensor(a!) input, str activation, float negative_slope) -> "
      "Tensor");
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    library.impl("norm_activation", torch::dispatch(key, norm_activation));
    library.impl("norm_activation_", torch::dispatch(key, norm_activation_));
  }
}

Activated call_activation_operator(const at::Tensor& x, Act act, double slope,
                                   bool inplace) {
  const auto find = [](const char* name) {
    return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  };
  static const auto reading =
      find("safe_ops::norm_activation").typed<decltype(norm_activation)>();
  static const auto writing =
      find("safe_ops::norm_activation_").typed<decltype(norm_activation_)>();
  if (inplace) return {x, writing.call(x, name_of(act), slope)};
  return reading.call(x, name_of(act), slope);
}

at::Tensor identity_statistics(const at::Tensor& like, int64_t channels,
                               at::ScalarType type) {
  const Unseen unseen;
  const at::Tensor rows =
      allocate({kStatistics, channels}, {channels, 1}, like, at::toOpMathType(type));
  rows.zero_()[kScale].fill_(1);
  return rows;
}

std::pair<at::Tensor, at::Tensor> activate_alone(const at::Tensor& x, Act act,
                                                 double slope, bool inplace,
                                                 bool keeps_mask) {
  TORCH_CHECK(x.dim() >= 2, "safe_ops: a norm has no output of shape ", x.sizes());
  const Order order = norm_order(x);
  const NormCall call{lines_in(x.sizes(), 1, order), act, Source::kSaved, slope};
  const at::Tensor mask = new_bytes(keeps_mask ? call.mask_bytes() : 0, x);
  NormTensors t{in_order(x, order), identity_statistics(x, x.size(1), x.scalar_type())};
  t.out = inplace ? t.x : empty_in_order(x, order);
  if (keeps_mask) t.mask = mask;
  norm(call, t);
  return {t.out, mask};
}

uint64_t checksum_of(const at::Tensor& t) {
  const uint64_t sum =
      cpu::checksum(static_cast<const char*>(t.const_data_ptr()), t.nbytes());
  return std::accumulate(t.strides().begin(), t.strides().end(), sum, mixed);
}

NormResults call_norm_operator(const NormInputs& in, const NormCall& call,
                               bool keeps_mask) {
  const auto find = [](const char* overload) {
    return c10::Dispatcher::singleton()
        .findSchemaOrThrow("safe_ops::fused_batch_norm", overload)
        .typed<decltype(fused_batch_norm)>();
  };
  static const auto reading = find(""), updating = find("update");
  const bool trains = call.source == Source::kBatch;
  return (trains && in.mean.defined() ? updating : reading)
      .call(in.x, if_defined(in.weight), if_defined(in.bias), if_defined(in.mean),
            if_defined(in.var), trains, call.momentum, call.eps, name_of(call.act),
            call.slope, if_defined(in.residual), keeps_mask);
}

}  // namespace safe_ops
