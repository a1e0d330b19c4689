// A fused norm's backward, in its kernels and in stock's ops.
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/hardswish_backward.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include "../torch_assumptions.h"
#include "norm.h"
#include "norm_operators.h"

namespace safe_ops {
namespace {

bool kernels_take(const at::Tensor& grad) {
  return !is_recording() && is_plain(grad) && thread_is_untraced();
}

Order saved_order(const SavedNorm& norm, int64_t dims) {
  return norm.order.defined() ? read_order(norm.order, dims) : norm_order(norm.x);
}

// One call of the backward kernels.
struct Launch {
  // A checkpoint may recompute the forward in another layout.
  Launch(const at::Tensor& grad, const SavedNorm& norm)
      : order(saved_order(norm, grad.dim())), call(norm.call) {
    call.shape = lines_in(grad.sizes(), 1, order);
    call.samples = norm.statistics.size(0);
    TORCH_CHECK(!norm.x.defined() || norm.x.sizes() == grad.sizes(),
                "safe_ops: the saved input has shape ", norm.x.sizes(),
                ", but its gradient has shape ", grad.sizes());
    const bool spent = is_spent(grad);
    tensors.other = in_order(grad, order);
    // Where x was not kept, no wanted result depends on it.
    tensors.x = norm.x.defined() ? in_order(norm.x, order) : tensors.other;
    tensors.statistics = norm.statistics.contiguous();
    if (norm.mask.defined()) tensors.mask = norm.mask.contiguous();
    if (spent || !tensors.other.is_same(grad)) unused = tensors.other;
  }

  at::Tensor new_result() {
    return unused.defined() ? std::move(unused) : empty_in_order(tensors.other, order);
  }

  Order order;
  NormCall call;
  NormTensors tensors;
  at::Tensor unused;  // The gradient's memory, if a result may take it.
};

// Only the kernel finds the side of a kink exactly as forward did.
at::Tensor passes(const at::Tensor& grad, const SavedNorm& norm) {
  const Unseen unseen;
  const auto options = norm.statistics.options().dtype(grad.scalar_type());
  Launch launch(norm.statistics.new_ones({}, options).expand(grad.sizes()), norm);
  if (traits_of(norm.call.act.formula).backward == Formulas::code<Leak>())
    launch.call.act.a = 0;
  launch.tensors.gated = launch.new_result();
  norm_backward(launch.call, launch.tensors);
  return launch.tensors.gated.ne(0);
}

// Stock's batch norm can take a tensor of one sample for channels-first in one place
// and for channels-last in another. With these strides there is no doubt.
at::Tensor with_usual_strides(const at::Tensor& t) {
  if (t.size(0) > 1) return t;
  const bool is_last = (Unseen(), norm_order(t)[1] != 1);
  const at::Tensor ordered = is_last ? t.movedim(1, -1) : t;
  const at::Tensor usual = ordered.flatten().view(ordered.sizes());
  return is_last ? usual.movedim(-1, 1) : usual;
}

// A statistic or a parameter, shaped to broadcast over this many dimensions.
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
      : norm_(norm),
        has_sets_(norm.call.group > 1 || norm.statistics.size(0) > 1),
        x_(with_usual_strides(norm.call.has_addend ? with_addend() : norm.x)) {
    const auto of_sets = [&](const at::Tensor& t) {
      return t.slice(1, 0, {}, norm.call.group).reshape(-1);
    };
    mean_ = of_sets(row(kCenter).add(row(kRemainder)));
    invstd_ = of_sets(row(kInvstd));
    weight_ = norm.weight.defined()
                  ? norm.weight.to(norm.statistics.scalar_type())
                  : with_history(row(kScale)[0].div(row(kInvstd)[0]), kWeightEdge);
    if (norm.trains()) return;
    running_mean_ = mean_, running_var_ = invstd_.pow(-2).sub(norm.call.eps);
  }

  at::Tensor output() const {
    const at::Tensor bias =
        with_history(row(kOffset).addcmul(row(kRemainder), row(kScale)), kBiasEdge);
    if (!has_sets_) return forward(x_, weight_, bias.squeeze(0));
    return weighted(normalised())
        .add(broadcastable(bias, x_.dim()))
        .to(x_.scalar_type());
  }

  // Those of the input, the weight and the bias.
  std::tuple<at::Tensor, at::Tensor, at::Tensor> gradients(
      const at::Tensor& grad) const {
    if (!has_sets_) return backward(with_usual_strides(grad), x_, weight_);
    const at::Tensor wide = grad.to(mean_.scalar_type());
    const at::Tensor of_input =
        std::get<0>(backward(in_sets(weighted(wide)), in_sets(x_), {}));
    return {of_input.reshape(grad.sizes()).to(grad.scalar_type()),
            channel_sums(wide.mul(normalised())), channel_sums(wide)};
  }

 private:
  at::Tensor row(Statistic statistic) const {
    return norm_.statistics.select(1, statistic);
  }
  // For a parameter whose values are known only from the statistics.
  at::Tensor with_history(const at::Tensor& values, NormEdge edge) const {
    if (!is_recording() || norm_.edges.empty() || !norm_.edges[edge].is_valid())
      return values;
    return values.add(zeros_with(norm_.edges[edge], values));
  }
  // Up to a constant for each set, the addend is what sets its channels' centers apart.
  at::Tensor with_addend() const {
    const at::Tensor centers = row(kCenter).unflatten(1, {-1, norm_.call.group});
    const at::Tensor addend = centers.narrow(2, 0, 1).sub(centers).flatten(1);
    return norm_.x.add(broadcastable(with_history(addend, kAddendEdge), norm_.x.dim()))
        .to(norm_.x.scalar_type());
  }
  at::Tensor in_sets(const at::Tensor& t) const {
    return t.to(mean_.scalar_type()).reshape({1, mean_.size(0), -1});
  }
  at::Tensor normalised() const {
    return forward(in_sets(x_), {}, {}).reshape(x_.sizes());
  }
  at::Tensor weighted(const at::Tensor& t) const {
    return t.mul(broadcastable(weight_, t.dim()));
  }
  at::Tensor forward(const at::Tensor& x, const at::Tensor& weight,
                     const at::Tensor& bias) const {
    return std::get<0>(at::native_batch_norm(x, weight, bias, running_mean_,
                                             running_var_, norm_.trains(), 0,
                                             norm_.call.eps));
  }
  std::tuple<at::Tensor, at::Tensor, at::Tensor> backward(
      const at::Tensor& grad, const at::Tensor& x, const at::Tensor& weight) const {
    return at::native_batch_norm_backward(
        grad, x, weight, running_mean_, running_var_, mean_, invstd_, norm_.trains(),
        norm_.call.eps, {true, !has_sets_, !has_sets_});
  }

  const SavedNorm& norm_;
  const bool has_sets_;
  at::Tensor x_, weight_, mean_, invstd_, running_mean_, running_var_;
};

// Each smooth activation's gradient, in ops that have a derivative. One that is missing
// here does not compile.
at::Tensor smooth_gradient(Silu, const at::Tensor& grad, const at::Tensor& z) {
  const at::Tensor sigmoid = z.sigmoid();
  return grad.mul(sigmoid).mul(z.mul(sigmoid.neg().add(1)).add(1));
}
at::Tensor smooth_gradient(Hardswish, const at::Tensor& grad, const at::Tensor& z) {
  return at::hardswish_backward(grad, z);
}
at::Tensor smooth_gradient(Gelu, const at::Tensor& grad, const at::Tensor& z) {
  return at::gelu_backward(grad, z, "none");
}
at::Tensor smooth_gradient(GeluTanh, const at::Tensor& grad, const at::Tensor& z) {
  return at::gelu_backward(grad, z, "tanh");
}
at::Tensor smooth_gradient(Mish, const at::Tensor& grad, const at::Tensor& z) {
  const at::Tensor tanh = at::softplus(z).tanh();
  return grad.mul(z.mul(z.sigmoid()).mul(tanh.square().neg().add(1)).add(tanh));
}

// The gradient of the activation's input.
at::Tensor gated(const at::Tensor& grad, const SavedNorm& norm) {
  const Call& act = norm.call.act;
  if (act.formula == kNoActivation.formula) return grad;
  at::Tensor out;
  Formulas::with_activation(act.formula, [&]<class F>(F formula) {
    if constexpr (F::kSmooth)
      out = smooth_gradient(formula, grad, StockNorm(norm).output());
  });
  if (out.defined()) return out;
  // Our own op keeps one bit for each element, where stock's would keep a byte.
  const at::Tensor bits = passes(grad, norm);
  const int backward = traits_of(act.formula).backward;
  out = try_activate(grad, {backward, act.a, act.a}, false, bits);
  if (!out.defined())
    out = backward == Formulas::code<Select>() ? at::where(bits, grad, 0)
                                               : at::where(bits, grad, grad.mul(act.a));
  return anchored(out, norm.edges, bits);
}

void all_but_the_addends(const at::Tensor& incoming, const SavedNorm& norm,
                         Backward::Wanted wanted, autograd::variable_list& results) {
  if (kernels_take(incoming)) {
    const at::AutoDispatchBelowADInplaceOrView below;
    Launch launch(incoming, norm);
    NormTensors& t = launch.tensors;
    const bool is_activated = norm.call.act.formula != kNoActivation.formula;
    if (wanted[kResidualEdge])
      results[kResidualEdge] = is_activated ? t.gated = launch.new_result()
                                            : (launch.unused.reset(), incoming);
    if (wanted[kInputEdge]) results[kInputEdge] = t.out = launch.new_result();
    const auto parameter = [&] {
      return allocate({t.x.size(1)}, {1}, t.x, norm.parameter_type);
    };
    if (wanted[kWeightEdge]) results[kWeightEdge] = t.grad_weight = parameter();
    if (wanted[kBiasEdge]) results[kBiasEdge] = t.grad_bias = parameter();
    return norm_backward(launch.call, t);
  }
  const at::Tensor grad = results[kResidualEdge] = gated(incoming, norm);
  if (norm.x.defined()) {
    std::tie(results[kInputEdge], results[kWeightEdge], results[kBiasEdge]) =
        StockNorm(norm).gradients(grad);
  } else {  // The norm is frozen.
    const at::Tensor scale =
        broadcastable(norm.statistics.select(1, kScale), grad.dim());
    results[kInputEdge] = grad.mul(scale).to(grad.scalar_type());
    if (wanted[kBiasEdge]) results[kBiasEdge] = channel_sums(grad);
  }
}

}  // namespace

void norm_gradients(const at::Tensor& grad, const SavedNorm& norm,
                    Backward::Wanted wanted, autograd::variable_list& results) {
  RECORD_FUNCTION("safe_ops::fused_norm_backward", c10::ArrayRef<const c10::IValue>{});
  // Where each channel loses its own mean, an addend has no effect.
  const bool cancels = norm.trains() && norm.call.group == 1 && !is_recording();
  const bool sums = wanted[kAddendEdge] && !cancels;
  all_but_the_addends(grad, norm, wanted | Backward::Wanted(sums << kInputEdge),
                      results);
  if (wanted[kAddendEdge])  // The engine sums this to the addend's shape.
    results[kAddendEdge] = sums ? results[kInputEdge].flatten(2).sum(2)
                                : at::zeros_like(norm.statistics.select(1, kCenter));
  for (size_t i = 0; i < results.size(); ++i)
    if (!wanted[i]) results[i].reset();
}

}  // namespace safe_ops
