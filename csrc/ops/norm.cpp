// The fused batch norm's autograd node. safe_ops/_ops/norm.py runs what it declines.
#include <ATen/OpMathType.h>

#include <bit>

#include "../torch_assumptions.h"
#include "backward.h"
#include "norm_operators.h"

namespace safe_ops {
namespace {

PerDevice<bool> norm_devices;

// The inputs are x, the residual if there is one, and the statistics.
Replay replay_of(NormCall call, const Order& order) {
  call.source = Source::kSaved;
  return [call, order](std::vector<at::Tensor>& inputs, bool owns_first) {
    NormTensors t{in_order(inputs[0], order), inputs.back()};
    if (inputs.size() == 3) t.other = in_order(inputs[1], order);
    t.out = owns_first || !t.x.is_same(inputs[0]) ? t.x : empty_in_order(t.x, order);
    norm(call, t);
    return t.out;
  };
}

struct NormBackward final : Backward {
  enum Edge { kInput, kWeight, kBias, kResidual };
  enum Kept { kKeptStatistics, kKeptInput, kKeptWeight, kKeptMask, kKeptOrder };

  NormCall call{};
  at::ScalarType parameter_type{};

  std::vector<int64_t> settings() const override {
    return {int(call.act), int(call.source), int(parameter_type),
            std::bit_cast<int64_t>(call.slope), std::bit_cast<int64_t>(call.eps)};
  }
  python::Producer blank() const override {
    const auto node = make_node<NormBackward>();
    node->call = call;
    node->parameter_type = parameter_type;
    return node;
  }

  std::string name() const override { return "SafeBatchNormActBackward"; }

  void gradients(const at::Tensor& grad, const Tensors& kept, Wanted wanted,
                 autograd::variable_list& results) const override {
    RECORD_FUNCTION("safe_ops::fused_batch_norm_backward",
                    c10::ArrayRef<const c10::IValue>{});
    if (is_recording() || !is_plain(grad) || !thread_is_untraced()) {
      results = in_python(grad, kept);
      for (size_t i = 0; i < results.size(); ++i)
        if (!wanted[i]) results[i].reset();
      return;
    }
    const at::AutoDispatchBelowADInplaceOrView below;
    const bool spent = is_spent(grad);
    const Order order = order_for(grad, kept);
    NormTensors t = inputs_for(in_order(grad, order), kept, order);
    at::Tensor spare = spent || !t.other.is_same(grad) ? t.other : at::Tensor();
    const auto take = [&] {
      return spare.defined() ? std::move(spare) : empty_in_order(grad, order);
    };
    if (wanted[kResidual])
      results[kResidual] =
          call.act == Act::kNone ? (spare.reset(), grad) : t.gated = take();
    if (wanted[kInput]) results[kInput] = t.out = take();
    const auto parameter = [&] {
      return allocate({grad.size(1)}, {1}, grad, parameter_type);
    };
    if (wanted[kWeight]) results[kWeight] = t.grad_weight = parameter();
    if (wanted[kBias]) results[kBias] = t.grad_bias = parameter();
    norm_backward(call_for(grad, order), t);
  }

 private:
  // A checkpoint may recompute the forward in another layout.
  static Order order_for(const at::Tensor& grad, const Tensors& kept) {
    if (kept[kKeptOrder].defined()) return read_order(kept[kKeptOrder], grad.dim());
    return norm_order(kept[kKeptInput]);
  }

  NormCall call_for(const at::Tensor& grad, const Order& order) const {
    NormCall shaped = call;
    shaped.shape = lines_in(grad.sizes(), 1, order);
    return shaped;
  }

  // Where x was not kept, no wanted result depends on it.
  static NormTensors inputs_for(const at::Tensor& dense, const Tensors& kept,
                                const Order& order) {
    const at::Tensor &x = kept[kKeptInput], &mask = kept[kKeptMask];
    TORCH_CHECK(!x.defined() || x.sizes() == dense.sizes(),
                "safe_ops: the saved input has shape ", x.sizes(),
                ", but its gradient has shape ", dense.sizes());
    return {.x = x.defined() ? in_order(x, order) : dense,
            .statistics = kept[kKeptStatistics].contiguous(),
            .other = dense,
            .mask = mask.defined() ? mask.contiguous() : mask};
  }

  // Nonzero where the slope is 1. Only the kernel finds that exactly as forward did.
  at::Tensor passes(const at::Tensor& grad, const Tensors& kept) const {
    if (is_smooth(call.act) || call.act == Act::kNone) return {};
    const c10::impl::ForceDispatchKeyGuard unseen(
        c10::default_included_set,
        c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    const Order order = order_for(grad, kept);
    const at::Tensor ones = allocate(grad.sizes(), dense_strides(grad.sizes(), order),
                                     kept[kKeptStatistics], grad.scalar_type())
                                .fill_(1);
    NormTensors t = inputs_for(ones, kept, order);
    t.gated = ones;
    NormCall blocking = call_for(grad, order);
    blocking.slope = 0;
    norm_backward(blocking, t);
    return ones;
  }

  autograd::variable_list in_python(const at::Tensor& grad, const Tensors& kept) const {
    autograd::variable_list edges(4);
    for (size_t i = 0; is_recording() && i < num_outputs(); ++i)
      edges[i] = tensor_with(next_edge(i), kept[kKeptStatistics]);
    return python::norm_gradients({grad, kept[kKeptInput], kept[kKeptWeight],
                                   kept[kKeptStatistics], passes(grad, kept)},
                                  edges, call);
  }
};

// The parameters' common type, or nothing if stock must serve or complain.
std::optional<at::ScalarType> type_of_parameters(const NormInputs& in) {
  std::optional<at::ScalarType> type;
  for (const at::Tensor* p : {&in.weight, &in.bias, &in.mean, &in.var}) {
    if (!p->defined()) continue;
    if (!is_plain(*p) || p->device() != in.x.device() || p->dim() != 1 ||
        p->size(0) != in.x.size(1) || !p->is_contiguous() ||
        p->scalar_type() != type.value_or(p->scalar_type()))
      return {};
    type = p->scalar_type();
  }
  const at::ScalarType own = in.x.scalar_type();
  return type.value_or(own) == own       ? own
         : type == at::toOpMathType(own) ? type
                                         : std::nullopt;
}

bool takes(const NormInputs& in, const NormCall& call) {
  const at::Tensor &x = in.x, &residual = in.residual;
  const bool trains = call.source == Source::kBatch;
  if (!is_norm_served(x) || x.dim() < 2 || !x.numel() || !(call.eps > 0) ||
      (trains && x.numel() == x.size(1)))
    return false;
  if (in.mean.defined() != in.var.defined() || !(trains || in.mean.defined()))
    return false;
  for (const at::Tensor* running : {&in.mean, &in.var}) {
    if (running->defined() &&
        (running->requires_grad() ||
         (trains && running->is_inference() && !c10::InferenceMode::is_enabled())))
      return false;
  }
  // Stock's next op would give other strides to a result that is in both layouts at
  // once, and a sum takes the residual's in the dimensions of size 1. On a GPU, stock's
  // norms differ in what they make of unusual strides.
  const Order order = norm_order(x);
  const auto has_results_strides = [&](const at::Tensor& t) {
    return t.strides().equals(dense_strides(x.sizes(), order));
  };
  const bool is_in_both =
      order[1] != 1 && (x.size(1) == 1 || x.numel() == x.size(0) * x.size(1));
  if (is_in_both || (!x.is_cpu() && !has_results_strides(x))) return false;
  return !residual.defined() ||
         (is_plain(residual) && !is_smooth(call.act) && residual.sizes() == x.sizes() &&
          residual.scalar_type() == x.scalar_type() &&
          residual.device() == x.device() &&
          (has_results_strides(residual) || !std::ranges::count(x.sizes(), 1)));
}

}  // namespace

void serve_norms(c10::Device device, bool served) { norm_devices[device] = served; }

// Unlike the other ops, this one has no Python twin with the same bits and the same
// saved tensors. So it stays under a dispatch mode, which a checkpoint may need.
bool is_norm_served(const at::Tensor& x) {
  return is_plain(x) && norm_devices[x.device()] && kernel_type(x.scalar_type()) &&
         thread_is_untraced();
}

at::Tensor try_batch_norm(const NormInputs& in, bool training, double momentum,
                          double eps, std::string_view activation, double slope,
                          bool inplace) {
  NormCall call{{},
                act_named(activation),
                training ? Source::kBatch : Source::kRunning,
                slope,
                momentum,
                eps};
  const auto parameter_type = takes(in, call) ? type_of_parameters(in) : std::nullopt;
  if (!parameter_type) return {};
  const auto learns = [](const at::Tensor& t) {
    return t.defined() && t.requires_grad();
  };
  const bool record = is_recording() && (learns(in.x) || learns(in.weight) ||
                                         learns(in.bias) || learns(in.residual));
  // A frozen norm is affine, so its backward needs nothing of x but the slope.
  const bool keeps_input = training || learns(in.weight) || is_smooth(call.act);
  const bool keeps_mask =
      record && call.act != Act::kNone && (in.residual.defined() || !keeps_input);

  decltype(make_node<NormBackward>()) node;
  if (record) {
    node = make_node<NormBackward>();
    node->set_next_edges(
        autograd::collect_next_edges(in.x, in.weight, in.bias, in.residual));
  }
  const Order order = norm_order(in.x);
  call.shape = lines_in(in.x.sizes(), 1, order);
  at::Tensor out, statistics, mask;
  const std::array<at::Tensor, 2> inputs{in.x, in.residual};
  run_recorded(
      {inputs.data(), size_t{1} + in.residual.defined()}, record, [&](bool is_wanted) {
        const at::AutoDispatchBelowADInplaceOrView below;
        std::tie(out, statistics, mask) = call_norm_operator(in, call, keeps_mask);
        return is_wanted ? Made{out, replay_of(call, order), {statistics}} : Made{};
      });
  if (!record) return out;

  node->call = call;
  node->parameter_type = *parameter_type;
  const at::Tensor none;
  Backward::attach(
      node, out, false,
      {statistics, keeps_input ? in.x : none, in.weight, keeps_mask ? mask : none,
       keeps_mask || !keeps_input ? order_tensor(order) : none});
  if (call.act == Act::kRelu || (call.act == Act::kLeakyRelu && inplace))
    node->watch.add_output(out);
  for (const at::Tensor& t : {keeps_input ? none : in.x, in.mean, in.var})
    node->watch.add_input(t);
  return out;
}

}  // namespace safe_ops
