// A fused norm's backward, in its kernels and in stock's ops.
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/hardswish_backward.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <ATen/ops/softplus.h>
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
            norm.eps,
            norm.statistics.size(0),
            norm.group};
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

// A statistic or a parameter, shaped to broadcast with a tensor of this many
// dimensions.
at::Tensor broadcastable(const at::Tensor& values, int64_t dims) {
  at::DimVector shape(dims, 1);
  shape[0] = -1, shape[1] = values.size(-1);
  return values.reshape(shape);
}

at::Tensor channel_sums(const at::Tensor& t) {
  at::DimVector shape(t.dim() - 1, 1);
  shape[0] = t.size(1);
  return t.sum_to_size(shape).reshape(-1);
}

// The norm as one of stock's batch norms, in the type of the statistics. For a group
// norm each set is a channel of that, and the weight and the bias come after it.
class StockNorm {
 public:
  explicit StockNorm(const SavedNorm& norm)
      : norm_(norm), has_sets_(norm.group > 1 || norm.statistics.size(0) > 1) {
    if (norm.weight.defined()) weight_ = norm.weight.to(norm.statistics.scalar_type());
    const auto of_sets = [&](const at::Tensor& t) {
      return t.slice(1, 0, {}, norm.group).reshape(-1);
    };
    mean_ = of_sets(row(kCenter).add(row(kRemainder)));
    invstd_ = of_sets(row(kInvstd));
    if (norm.trains) return;
    running_mean_ = mean_, running_var_ = invstd_.pow(-2).sub(norm.eps);
    if (!weight_.defined()) weight_ = of_sets(row(kScale)).div(invstd_);
  }

  at::Tensor output() const {
    at::Tensor bias = row(kOffset).addcmul(row(kRemainder), row(kScale));
    if (is_recording() && norm_.bias.is_valid())
      bias = bias.add(zeros_with(norm_.bias, bias));
    if (!has_sets_) return forward(norm_.x, weight_, bias.squeeze(0));
    return weighted(normalised())
        .add(broadcastable(bias, norm_.x.dim()))
        .to(norm_.x.scalar_type());
  }

  // Those of the input, the weight and the bias.
  std::tuple<at::Tensor, at::Tensor, at::Tensor> gradients(
      const at::Tensor& grad) const {
    if (!has_sets_) return backward(grad, norm_.x, weight_);
    const at::Tensor wide = grad.to(mean_.scalar_type());
    const at::Tensor of_input =
        std::get<0>(backward(in_sets(weighted(wide)), in_sets(norm_.x), {}));
    return {of_input.reshape(grad.sizes()).to(grad.scalar_type()),
            channel_sums(wide.mul(normalised())), channel_sums(wide)};
  }

 private:
  at::Tensor row(Statistic statistic) const {
    return norm_.statistics.select(1, statistic);
  }
  at::Tensor in_sets(const at::Tensor& t) const {
    return t.to(mean_.scalar_type()).reshape({1, mean_.size(0), -1});
  }
  at::Tensor normalised() const {
    return forward(in_sets(norm_.x), {}, {}).reshape(norm_.x.sizes());
  }
  at::Tensor weighted(const at::Tensor& t) const {
    return weight_.defined() ? t.mul(broadcastable(weight_, t.dim())) : t;
  }
  at::Tensor forward(const at::Tensor& x, const at::Tensor& weight,
                     const at::Tensor& bias) const {
    return std::get<0>(at::native_batch_norm(x, weight, bias, running_mean_,
                                             running_var_, norm_.trains, 0, norm_.eps));
  }
  std::tuple<at::Tensor, at::Tensor, at::Tensor> backward(
      const at::Tensor& grad, const at::Tensor& x, const at::Tensor& weight) const {
    return at::native_batch_norm_backward(grad, x, weight, running_mean_, running_var_,
                                          mean_, invstd_, norm_.trains, norm_.eps,
                                          {true, !has_sets_, !has_sets_});
  }

  const SavedNorm& norm_;
  const bool has_sets_;
  at::Tensor weight_, mean_, invstd_, running_mean_, running_var_;
};

}  // namespace

at::Tensor gated(const Share& share, const SavedNorm& norm,
                 const autograd::edge_list& anchors) {
  const at::Tensor& grad = share.grad;
  if (share.act == Act::kNone) return grad;
  if (kernels_take(grad)) return gated_by_kernels(share, norm);
  if (share.act == Act::kHardswish)
    return at::hardswish_backward(grad, StockNorm(norm).output());
  if (share.act == Act::kGelu || share.act == Act::kGeluTanh)
    return at::gelu_backward(grad, StockNorm(norm).output(),
                             share.act == Act::kGelu ? "none" : "tanh");
  if (is_smooth(share.act)) {  // Stock's backward kernels for these have no derivative.
    const at::Tensor z = StockNorm(norm).output(), sigmoid = z.sigmoid();
    if (share.act == Act::kSilu)
      return grad.mul(sigmoid).mul(z.mul(sigmoid.neg().add(1)).add(1));
    const at::Tensor tanh = at::softplus(z).tanh();
    return grad.mul(z.mul(sigmoid).mul(tanh.square().neg().add(1)).add(tanh));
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
  RECORD_FUNCTION("safe_ops::fused_norm_backward", c10::ArrayRef<const c10::IValue>{});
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
    std::tie(results[kInput], results[kWeight], results[kBias]) =
        StockNorm(norm).gradients(grad);
  } else {  // The norm is frozen.
    const at::Tensor scale =
        broadcastable(norm.statistics.select(1, kScale), grad.dim());
    results[kInput] = grad.mul(scale).to(grad.scalar_type());
    if (wanted[kBias]) results[kBias] = channel_sums(grad);
  }
  for (size_t i = 0; i < results.size(); ++i)
    if (!wanted[i]) results[i].reset();
}

}  // namespace safe_ops
