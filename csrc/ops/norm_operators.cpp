#include "norm_operators.h"

#include <ATen/OpMathType.h>

#include "../hash.h"
#include "backward.h"
#include "cpu_launch.h"
#include "operators.h"

namespace safe_ops {
namespace {

using Optional = std::optional<at::Tensor>;

at::Tensor new_statistics(const at::Tensor& like, int64_t samples, int64_t channels,
                          at::ScalarType type) {
  return allocate({samples, kStatistics, channels},
                  {kStatistics * channels, channels, 1}, like, at::toOpMathType(type));
}

NormResults fused_norm(const at::Tensor& x, const Optional& weight,
                       const Optional& bias, const Optional& mean, const Optional& var,
                       bool training, double momentum, double eps,
                       std::string_view activation, double slope,
                       const Optional& residual, bool keeps_mask, int64_t groups) {
  TORCH_CHECK(x.dim() >= 2 && (!residual || residual->sizes() == x.sizes()),
              "safe_ops: cannot normalise a tensor of shape ", x.sizes());
  const Order order = norm_order(x);
  const NormCall call =
      norm_call(x, groups, training, momentum, eps, act_named(activation), slope);
  const int64_t channels = x.size(1);
  const at::Tensor none, dense = in_order(x, order),
                         mask = new_bytes(keeps_mask ? call.mask_bytes(dense) : 0, x);
  const NormTensors t{
      .x = dense,
      .statistics = new_statistics(x, call.samples, channels, x.scalar_type()),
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
                           const Optional& residual, bool keeps_mask, int64_t groups) {
  TORCH_CHECK(!training || !(mean || var), "safe_ops: this overload updates nothing");
  return fused_norm(x, weight, bias, mean, var, training, momentum, eps, activation,
                    slope, residual, keeps_mask, groups);
}

// Repeats a forward from its statistics. It gives the mask, which is empty unless it
// was asked for.
at::Tensor normalise_into(const at::Tensor& x, const Optional& residual,
                          const at::Tensor& statistics, const at::Tensor& result,
                          std::string_view activation, double slope, bool keeps_mask) {
  TORCH_CHECK(x.dim() >= 2 && result.sizes() == x.sizes(),
              "safe_ops: cannot normalise a tensor of shape ", x.sizes());
  const Order order = norm_order(result);
  TORCH_CHECK(is_in_order(result, order), "safe_ops: a norm's output must be dense");
  const NormCall call{lines_in(x.sizes(), 1, order),
                      act_named(activation),
                      Source::kSaved,
                      slope,
                      0,
                      0,
                      statistics.size(0)};
  const at::Tensor none, mask = new_bytes(keeps_mask ? call.mask_bytes(result) : 0, x);
  norm(call, {.x = in_order(x, order),
              .statistics = statistics,
              .other = residual ? in_order(*residual, order) : none,
              .out = result,
              .mask = keeps_mask ? mask : none});
  return mask;
}

using Activated = std::tuple<at::Tensor, at::Tensor>;

template <bool kInPlace>
Activated norm_activation(const at::Tensor& x, std::string_view name, double slope) {
  const at::Tensor out = kInPlace ? x : empty_in_order(x, norm_order(x));
  const at::Tensor mask = normalise_into(x, {}, identity_statistics(x, x.scalar_type()),
                                         out, name, slope, !is_smooth(act_named(name)));
  if (kInPlace) autograd::impl::bump_version(x);
  return {out, mask};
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

NormCall norm_call(const at::Tensor& x, int64_t groups, bool training, double momentum,
                   double eps, Act act, double slope) {
  const Source source = training ? Source::kBatch : Source::kRunning;
  NormCall call{
      lines_in(x.sizes(), 1, norm_order(x)), act, source, slope, momentum, eps};
  if (groups) call.samples = x.size(0), call.group = x.size(1) / groups;
  return call;
}

// As in stock, an update of the running statistics does not move their versions.
void define_norm_operators() {
  const std::string first = "(Tensor input, Tensor? weight, Tensor? bias, ";
  const std::string last =
      ", bool training, float momentum, float eps, str activation, "
      "float negative_slope, Tensor? residual, bool keeps_mask, int groups) "
      "-> (Tensor, Tensor, Tensor)";
  define_operator("fused_norm" + first + "Tensor? mean, Tensor? var" + last,
                  without_update);
  define_operator("fused_norm.update" + first +
                      "Tensor(a!)? running_mean, Tensor(b!)? running_var" + last,
                  fused_norm);
  define_operator(
      "normalise_into(Tensor input, Tensor? residual, Tensor statistics, "
      "Tensor(a!) result, str activation, float negative_slope, bool keeps_mask) "
      "-> Tensor",
      normalise_into);
  const std::string options = " input, str activation, float negative_slope) -> ";
  define_operator("norm_activation(Tensor" + options + "(Tensor, Tensor)",
                  norm_activation<false>);
  define_operator("norm_activation_(Tensor(a!)" + options + "(Tensor(a!), Tensor)",
                  norm_activation<true>);
}

Activated call_activation_operator(const at::Tensor& x, Act act, double slope,
                                   bool inplace) {
  using Kernel = decltype(norm_activation<false>);
  static const auto reading = find_operator<Kernel>("safe_ops::norm_activation"),
                    writing = find_operator<Kernel>("safe_ops::norm_activation_");
  return (inplace ? writing : reading).call(x, name_of(act), slope);
}

at::Tensor identity_statistics(const at::Tensor& like, at::ScalarType type) {
  const Unseen unseen;
  return new_statistics(like, 1, 0, type);
}

uint64_t checksum_of(const at::Tensor& t) {
  const uint64_t sum =
      cpu::checksum(static_cast<const char*>(t.const_data_ptr()), t.nbytes());
  return std::accumulate(t.strides().begin(), t.strides().end(), sum, mixed);
}

NormResults call_norm_operator(const NormInputs& in, const NormCall& call,
                               bool keeps_mask) {
  using Kernel = decltype(fused_norm);
  static const auto reading = find_operator<Kernel>("safe_ops::fused_norm"),
                    updating = find_operator<Kernel>("safe_ops::fused_norm", "update");
  const bool trains = call.source == Source::kBatch;
  return (trains && in.mean.defined() ? updating : reading)
      .call(in.x, if_defined(in.weight), if_defined(in.bias), if_defined(in.mean),
            if_defined(in.var), trains, call.momentum, call.eps, name_of(call.act),
            call.slope, if_defined(in.residual), keeps_mask, in.groups);
}

}  // namespace safe_ops
