#include "norm_operators.h"

#include <ATen/OpMathType.h>

#include "backward.h"
#include "operators.h"

namespace safe_ops {
namespace {

using Optional = std::optional<at::Tensor>;

NormResults fused_norm(const at::Tensor& x, const Optional& weight,
                       const Optional& bias, const Optional& mean, const Optional& var,
                       bool training, double momentum, double eps, int64_t formula,
                       double a, double b, const Optional& residual, bool keeps_mask,
                       int64_t groups, const Optional& addend) {
  TORCH_CHECK(x.dim() >= 2 && (!residual || residual->sizes() == x.sizes()),
              "safe_ops: cannot normalise a tensor of shape ", x.sizes());
  const Order order = norm_order(x);
  const NormCall call =
      norm_call(x, groups, training, momentum, eps, {int(formula), a, b});
  const int64_t channels = x.size(1);
  const at::ScalarType wide = at::toOpMathType(x.scalar_type());
  const at::Tensor none, dense = in_order(x, order),
                         mask = new_bytes(keeps_mask ? call.mask_bytes(dense) : 0, x);
  const NormTensors t{
      .x = dense,
      .statistics = allocate({call.samples, kStatistics, channels},
                             {kStatistics * channels, channels, 1}, x, wide),
      .other = residual ? in_order(*residual, order) : none,
      .weight = weight.value_or(none),
      .bias = bias.value_or(none),
      .mean = mean.value_or(none),
      .var = var.value_or(none),
      .out = empty_in_order(x, order),
      .mask = keeps_mask ? mask : none,
      .addend = addend ? addend->to(wide).expand({call.samples, channels}).contiguous()
                       : none};
  norm(call, t);
  return {t.out, t.statistics, mask};
}

NormResults without_update(const at::Tensor& x, const Optional& weight,
                           const Optional& bias, const Optional& mean,
                           const Optional& var, bool training, double momentum,
                           double eps, int64_t formula, double a, double b,
                           const Optional& residual, bool keeps_mask, int64_t groups,
                           const Optional& addend) {
  TORCH_CHECK(!training || !(mean || var), "safe_ops: this overload updates nothing");
  return fused_norm(x, weight, bias, mean, var, training, momentum, eps, formula, a, b,
                    residual, keeps_mask, groups, addend);
}

// Repeats a forward from its statistics.
void normalise_into(const at::Tensor& x, const Optional& residual,
                    const at::Tensor& statistics, const at::Tensor& result,
                    int64_t formula, double a, double b) {
  TORCH_CHECK(x.dim() >= 2 && result.sizes() == x.sizes(),
              "safe_ops: cannot normalise a tensor of shape ", x.sizes());
  const Order order = norm_order(result);
  TORCH_CHECK(is_in_order(result, order), "safe_ops: a norm's output must be dense");
  const NormCall call{lines_in(x.sizes(), 1, order),
                      {int(formula), a, b},
                      Source::kSaved,
                      0,
                      0,
                      statistics.size(0)};
  norm(call, {.x = in_order(x, order),
              .statistics = statistics,
              .other = residual ? in_order(*residual, order) : at::Tensor(),
              .out = result});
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
                   double eps, const Call& act) {
  const Source source = training ? Source::kBatch : Source::kRunning;
  NormCall call{lines_in(x.sizes(), 1, norm_order(x)), act, source, momentum, eps};
  if (groups) call.samples = x.size(0), call.group = x.size(1) / groups;
  return call;
}

// As in stock, an update of the running statistics does not move their versions.
void define_norm_operators() {
  const std::string first = "(Tensor input, Tensor? weight, Tensor? bias, ";
  const std::string last =
      ", bool training, float momentum, float eps, int formula, "
      "float a, float b, Tensor? residual, bool keeps_mask, int groups, "
      "Tensor? addend) "
      "-> (Tensor, Tensor, Tensor)";
  define_operator("fused_norm" + first + "Tensor? mean, Tensor? var" + last,
                  without_update);
  define_operator("fused_norm.update" + first +
                      "Tensor(a!)? running_mean, Tensor(b!)? running_var" + last,
                  fused_norm);
  define_operator(
      "normalise_into(Tensor input, Tensor? residual, Tensor statistics, "
      "Tensor(a!) result, int formula, float a, float b) -> ()",
      normalise_into);
}

NormResults call_norm_operator(const NormInputs& in, const NormCall& call,
                               int64_t groups, bool keeps_mask) {
  using Kernel = decltype(fused_norm);
  static const auto reading = find_operator<Kernel>("safe_ops::fused_norm"),
                    updating = find_operator<Kernel>("safe_ops::fused_norm", "update");
  const bool trains = call.source == Source::kBatch;
  return (trains && in.mean.defined() ? updating : reading)
      .call(in.x, if_defined(in.weight), if_defined(in.bias), if_defined(in.mean),
            if_defined(in.var), trains, call.momentum, call.eps, call.act.formula,
            call.act.a, call.act.b, if_defined(in.residual), keeps_mask, groups,
            if_defined(in.addend));
}

}  // namespace safe_ops
