#include "fill.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

namespace safe_ops {
namespace {

struct FillBackward final : LinearBackward {
  at::DimVector shape;  // Of the flags.

  std::vector<int64_t> settings() const override {
    return {shape.begin(), shape.end()};
  }
  NodePointer blank() const override { return fill_backward(shape); }

  std::string name() const override { return "SafeFillBackward"; }

  at::Tensor pull(const at::Tensor& grad, const at::Tensor& bytes,
                  const at::Tensor&) const override {
    if (is_recording()) return {};
    RECORD_FUNCTION("safe_ops::apply_mask", c10::ArrayRef<const c10::IValue>{});
    const at::AutoDispatchBelowADInplaceOrView below;
    const bool spent = is_spent(grad);
    const Order order = usual_order(grad.dim());  // As stock's gradient has.
    const at::Tensor dense = in_order(grad, order);
    const at::Tensor out =
        spent || !dense.is_same(grad) ? dense : empty_in_order(grad, order);
    const at::Tensor mask = spread_mask(unfolded(bytes), false, grad.sizes(), order);
    map({Formulas::code<Select>(), 0, 0}, dense, {}, 1, out, mask);
    return out;
  }

  at::Tensor pull_with_stock_ops(const at::Tensor& grad, const at::Tensor& bytes,
                                 const at::Tensor&) const override {
    return grad.masked_fill(unfolded(bytes).logical_not(), 0);
  }

  at::Tensor unfolded(const at::Tensor& bytes) const {
    const Unseen unseen;
    const at::Tensor passes = at::empty(shape, bytes.options().dtype(at::kByte));
    fold(passes, 1, bytes.contiguous(), true);
    return passes.view(at::kBool);
  }
};

}  // namespace

// Where the innermost dimensions fill whole bytes, they are packed first, and only
// those bytes are repeated.
at::Tensor spread_mask(const at::Tensor& flags, bool invert, at::IntArrayRef sizes,
                       const Order& order, const at::Tensor& folded) {
  const at::Tensor mask = new_bytes(ceil_div(c10::multiply_integers(sizes), 8), flags);
  if (folded.defined())
    fold(unexpanded(flags).logical_not().contiguous().view(at::kByte), 1, folded,
         false);
  const at::Tensor expanded = flags.sizes() == sizes ? flags : flags.expand(sizes);
  int64_t run = 1, outer = is_expanded(expanded) && mask.numel() ? expanded.dim() : 0;
  while (outer > 0 && (run % 8 || run < 2048)) run *= sizes[order[--outer]];
  if (outer == 0) {
    pack(in_order(expanded, order), invert, mask);
    return mask;
  }
  const at::Tensor whole = expanded.permute(order);
  at::Tensor core = whole;
  for (int64_t d = 0; d < outer; ++d)
    if (core.stride(d) == 0) core = core.narrow(d, 0, 1);
  const auto in_runs = [&](const at::Tensor& bytes, const at::Tensor& like) {
    at::DimVector shape(like.sizes().slice(0, outer));
    shape.push_back(run / 8);
    return bytes.view(shape);
  };
  const at::Tensor packed = new_bytes(core.numel() / 8, flags);
  pack(core.contiguous(), invert, packed);
  in_runs(mask, whole).copy_(in_runs(packed, core));
  return mask;
}

at::Tensor flags_to_keep(const at::Tensor& x, const at::Tensor& flags) {
  const at::AutoDispatchBelowADInplaceOrView below;
  const at::Tensor own = unexpanded(flags);
  const int64_t count = own.numel();
  // A full mask is saved with the order of its bits.
  const bool is_smaller = count < x.numel() || count < ceil_div(count, 8) + x.dim();
  return x.numel() && is_smaller ? own : at::Tensor();
}

NodePointer fill_backward(at::IntArrayRef shape) {
  const auto node = make_node<FillBackward>();
  node->shape = at::DimVector(shape);
  return node;
}

}  // namespace safe_ops
