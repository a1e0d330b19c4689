#include "operators.h"

#include <torch/csrc/autograd/variable.h>
#include "cpu_launch.h"

#include "layout.h"

namespace safe_ops {
namespace {

using Optional = std::optional<at::Tensor>;

Optional map_into(const at::Tensor& x, const Optional& other, const Optional& gate,
                  const at::Tensor& result, int64_t formula, double a, double b,
                  bool keeps_mask) {
  const Order order = order_of(result);
  const bool sets_bit = traits_of(formula).sets_bit;
  at::Tensor mask = gate.value_or(at::Tensor()), second = other.value_or(at::Tensor());
  if (sets_bit && (gate || keeps_mask))
    mask = gate ? gate->clone() : new_bytes(ceil_div(x.numel(), 8), x);
  if (other)
    second = in_order(second.sizes() == x.sizes() ? second : second.expand(x.sizes()),
                      order);
  map({int(formula), a, b}, is_in_order(x, order) ? x : result.copy_(x), second, 1,
      result, mask);
  if (result.is_same(x)) torch::autograd::impl::bump_version(x);
  return sets_bit ? if_defined(mask) : std::nullopt;
}

void put_ones_(const at::Tensor& x, const at::Tensor& winners, int64_t dim,
               bool clears) {
  dim = c10::maybe_wrap_dim(dim, x.dim());
  const Order order = order_of(x);
  const at::Tensor index = in_order(winners, order);  // Nothing may fail after zero_().
  if (clears) x.zero_();
  put(x, lines_in(x.sizes(), dim, order), index, 1);
  torch::autograd::impl::bump_version(x);
}

}  // namespace

void define_operators() {
  define_operator("bernoulli_(Tensor(a!) flags, float p, Generator? generator) -> ()",
                  cpu::bernoulli);
  define_operator(
      "map_into(Tensor input, Tensor? other, Tensor? gate, Tensor(a!) result, "
      "int formula, float a, float b, bool keeps_mask) -> Tensor?",
      map_into);
  define_operator(
      "put_ones_(Tensor(a!) input, Tensor winners, int dim, bool clears) -> ()",
      put_ones_);
}

at::Tensor call_map(const Call& call, const at::Tensor& x, const at::Tensor& other,
                    const at::Tensor& gate, const at::Tensor& result, bool keeps_mask) {
  static const auto op = find_operator<decltype(map_into)>("safe_ops::map_into");
  return op
      .call(x, if_defined(other), if_defined(gate), result, call.formula, call.a,
            call.b, keeps_mask)
      .value_or(gate);
}

void call_put_ones(const at::Tensor& x, const at::Tensor& winners, int64_t dim,
                   bool clears) {
  static const auto op = find_operator<decltype(put_ones_)>("safe_ops::put_ones_");
  op.call(x, winners, dim, clears);
}

}  // namespace safe_ops
