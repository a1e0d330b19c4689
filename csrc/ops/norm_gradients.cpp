// The fused batch norm's backward, in its kernels and in stock's ops.
#include <ATen/ops/hardswish_backward.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <ATen/ops/where.h>

#include "../torch_assumptions.h"
#include "norm.h"
#include "norm_operators.h"

namespace safe_ops {
namespace {

bool kernels_take(const at::Tensor& grad) {
  return !is_recording() && is_plain(grad) && thread_is_untraced();
}

// One call of the backward kernels.
struct Launch {
  // A checkpoint may recompute the forward in another layout.
  Launch(const Share& share, const SavedNorm& norm) {
    const at::Tensor& saved_order = share.order.defined() ? share.order : norm.order;
    order = saved_order.defined() ? read_order(saved_order, share.grad.dim())
                                  : norm_order(norm.x);
    call = {lines_in(share.grad.sizes(), 1, order),
            share.act,
            norm.trains ? Source::kBatch : Source::kRunning,
            share.slope,
            0,
            norm.eps};
    TORCH_CHECK(!norm.x.defined() || norm.x.sizes() == share.grad.sizes(),
                "safe_ops: the saved input has shape ", norm.x.sizes(),
                ", but its gradient has shape ", share.grad.sizes());
    const bool spent = is_spent(share.grad);
    tensors.other = in_order(share.grad, order);
    // Where x was not kept, no wanted result depends on it.
    tensors.x = norm.x.defined() ? in_order(norm.x, order) : tensors.other;
    tensors.statistics = norm.statistics.contiguous();
    if (share.mask.defined()) tensors.mask = share.mask.contiguous();
    if (spent || !tensors.other.is_same(share.grad)) unused = tensors.other;
  }

  at::Tensor new_result() {
    return unused.defined() ? std::move(unused) : empty_in_order(tensors.other, order);
  }

  Order order;
  NormCall call;
  NormTensors tensors;
  at::Tensor unused;  // The gradient's memory, if a result may take it.
};

at::Tensor gated_by_kernels(const Share& share, const SavedNorm& norm) {
  const at::AutoDispatchBelowADInplaceOrView below;
  Launch launch(share, norm);
  launch.tensors.gated = launch.new_result();
  norm_backward(launch.call, launch.tensors);
  return launch.tensors.gated;
}

// Only the kernel finds the side of a kink exactly as forward did.
at::Tensor passes(const Share& share, const SavedNorm& norm) {
  const Unseen unseen;
  const auto options = norm.statistics.options().dtype(share.grad.scalar_type());
  const at::Tensor ones =
      norm.statistics.new_ones({}, options).expand(share.grad.sizes());
  return gated_by_kernels({ones, share.mask, share.order, share.act, 0}, norm).ne(0);
}

// The arguments of stock's norm, in the type of the statistics.
struct StockNorm {
  explicit StockNorm(const SavedNorm& norm) {
    const at::Tensor& rows = norm.statistics;
    if (norm.weight.defined()) weight = norm.weight.to(rows.scalar_type());
    mean = rows[kCenter].add(rows[kRemainder]);
    invstd = rows[kInvstd];
    if (!norm.trains) running_mean = mean, running_var = invstd.pow(-2).sub(norm.eps);
  }

  at::Tensor weight, mean, invstd, running_mean, running_var;
};

at::Tensor before_activation(const SavedNorm& norm) {
  const StockNorm stock(norm);
  const at::Tensor& rows = norm.statistics;
  at::Tensor bias = rows[kOffset].addcmul(rows[kRemainder], rows[kScale]);
  if (is_recording() && norm.bias.is_valid())
    bias = bias.add(zeros_with(norm.bias, rows));
  return std::get<0>(at::native_batch_norm(norm.x, stock.weight, bias,
                                           stock.running_mean, stock.running_var,
                                           norm.trains, 0, norm.eps));
}

}  // namespace

at::Tensor gated(const Share& share, const SavedNorm& norm,
                 const autograd::edge_list& anchors) {
  const at::Tensor& grad = share.grad;
  if (share.act == Act::kNone) return grad;
  if (kernels_take(grad)) return gated_by_kernels(share, norm);
  if (share.act == Act::kHardswish)
    return at::hardswish_backward(grad, before_activation(norm));
  if (share.act == Act::kSilu) {
    const at::Tensor z = before_activation(norm), sigmoid = z.sigmoid();
    return grad.mul(sigmoid).mul(z.mul(sigmoid.neg().add(1)).add(1));
  }
  // Our own op keeps one bit for each element, where stock's would keep a byte.
  const at::Tensor bits = passes(share, norm);
  const bool leaks = share.act == Act::kLeakyRelu;
  const int formula = leaks ? Formulas::code<Leak>() : Formulas::code<Select>();
  at::Tensor out = try_activate(grad, {formula, share.slope, 0}, false, bits);
  if (!out.defined())
    out =
        leaks ? at::where(bits, grad, grad.mul(share.slope)) : at::where(bits, grad, 0);
  return anchored(out, anchors, bits);
}

void norm_gradients(const Share& share, const SavedNorm& norm,
                    const autograd::edge_list& anchors, at::ScalarType parameter_type,
                    Backward::Wanted wanted, autograd::variable_list& results) {
  using enum NormBackward::Edge;
  RECORD_FUNCTION("safe_ops::fused_batch_norm_backward",
                  c10::ArrayRef<const c10::IValue>{});
  if (kernels_take(share.grad)) {
    const at::AutoDispatchBelowADInplaceOrView below;
    Launch launch(share, norm);
    NormTensors& t = launch.tensors;
    if (wanted[kResidual])
      results[kResidual] = share.act == Act::kNone ? (launch.unused.reset(), share.grad)
                                                   : t.gated = launch.new_result();
    if (wanted[kInput]) results[kInput] = t.out = launch.new_result();
    const auto parameter = [&] {
      return allocate({t.x.size(1)}, {1}, t.x, parameter_type);
    };
    if (wanted[kWeight]) results[kWeight] = t.grad_weight = parameter();
    if (wanted[kBias]) results[kBias] = t.grad_bias = parameter();
    return norm_backward(launch.call, t);
  }
  const at::Tensor grad = results[kResidual] = gated(share, norm, anchors);
  if (norm.x.defined()) {
    const StockNorm stock(norm);
    std::tie(results[kInput], results[kWeight], results[kBias]) =
        at::native_batch_norm_backward(grad, norm.x, stock.weight, stock.running_mean,
                                       stock.running_var, stock.mean, stock.invstd,
                                       norm.trains, norm.eps, {true, true, true});
  } else {  // The norm is frozen.
    at::DimVector shape(grad.dim() - 1, 1);
    shape[0] = grad.size(1);
    results[kInput] =
        grad.mul(norm.statistics[kScale].view(shape)).to(grad.scalar_type());
    if (wanted[kBias]) results[kBias] = grad.sum_to_size(shape).reshape(-1);
  }
  for (size_t i = 0; i < results.size(); ++i)
    if (!wanted[i]) results[i].reset();
}

}  // namespace safe_ops
