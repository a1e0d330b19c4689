#include "norm.h"

#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/graph_task.h>

#include <bit>

#include "../torch_assumptions.h"
#include "norm_operators.h"

namespace safe_ops {
namespace {

PerDevice<bool> norm_devices;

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

bool takes_groups(const at::Tensor& x, int64_t groups) {
  const int64_t plane = x.numel() / (x.size(0) * x.size(1)), group = x.size(1) / groups;
  // Each plane has its own row of statistics, which must not outweigh it.
  const int64_t row = kStatistics * c10::elementSize(at::toOpMathType(x.scalar_type()));
  // On a GPU, each channel's threads read the sums of its whole group.
  return x.size(1) % groups == 0 && plane * x.element_size() > row &&
         (x.is_cpu() || group <= 2 * plane) &&
         (x.is_contiguous() ==
          (x.suggest_memory_format() == at::MemoryFormat::Contiguous));
}

bool takes(const NormInputs& in, bool trains, double eps, Act act) {
  const at::Tensor &x = in.x, &residual = in.residual;
  if (!is_norm_served(x) || x.dim() < 2 || !x.numel() ||
      !(trains ? eps > 0 : eps >= 0) || (trains && x.numel() == x.size(1)) ||
      (in.groups && !takes_groups(x, in.groups)))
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
         (is_plain(residual) && !is_smooth(act) && residual.sizes() == x.sizes() &&
          residual.scalar_type() == x.scalar_type() &&
          residual.device() == x.device() &&
          (has_results_strides(residual) || !std::ranges::count(x.sizes(), 1)));
}

}  // namespace

std::vector<int64_t> NormBackward::settings() const {
  return {int(call.act),
          int(call.source),
          int(parameter_type),
          call.group,
          std::bit_cast<int64_t>(call.slope),
          std::bit_cast<int64_t>(call.eps)};
}

NodePointer NormBackward::blank() const {
  const auto node = make_node<NormBackward>();
  node->call = call;
  node->parameter_type = parameter_type;
  return node;
}

SavedNorm NormBackward::saved(at::ArrayRef<at::Tensor> kept) const {
  return {kept[kKeptStatistics],
          kept[kKeptInput],
          kept[kKeptWeight],
          kept[kKeptOrder],
          call.source == Source::kBatch,
          call.eps,
          call.group,
          num_outputs() ? next_edge(kBias) : autograd::Edge()};
}

bool NormBackward::is_gradient_unseen() {
  if (autograd::get_current_graph_task_id() < 0 || !tensor_pre_hooks().empty() ||
      !retains_grad_hooks().empty() || !pre_hooks().empty() || !post_hooks().empty())
    return false;
  const auto* plan = autograd::get_current_graph_task_exec_info();
  if (!plan || plan->empty()) return true;
  const auto found = plan->find(this);
  return found != plan->end() && found->second.needed_ && !found->second.captures_;
}

void NormBackward::leave(Share share) {
  const std::lock_guard<std::mutex> lock(mutex_);
  waiting_[autograd::get_current_graph_task_id()].shares.push_back(std::move(share));
}

Backward::Tensors NormBackward::lend() {
  const std::lock_guard<std::mutex> lock(mutex_);
  const int backward = autograd::get_current_graph_task_id();
  if (backward < 0) return unpacked();
  Tensors& kept = waiting_[backward].kept;
  return kept.empty() ? kept = unpacked() : kept;
}

autograd::variable_list NormBackward::apply(autograd::variable_list&& grads) {
  const std::lock_guard<std::mutex> lock(mutex_);
  autograd::variable_list results(num_outputs());
  Waiting waiting;
  if (auto entry = waiting_.extract(autograd::get_current_graph_task_id()))
    waiting = std::move(entry.mapped());
  auto& [shares, kept] = waiting;
  if (shares.empty() && !grads[0].defined()) return results;
  if (kept.empty()) kept = unpacked();
  if (layer && shares.empty()) layer->fed_other = true;
  if (grads[0].defined())
    shares.push_back({std::move(grads[0]), kept[kKeptMask], {}, call.act, call.slope});
  const SavedNorm norm = saved(kept);
  if (shares.size() > 1) {
    at::Tensor total;
    for (const Share& share : shares) {
      const at::Tensor grad = gated(share, norm, next_edges());
      total = total.defined() ? total.add(grad) : grad;
    }
    shares.clear();
    shares.push_back({std::move(total), {}, {}, Act::kNone, 0});
  }
  norm_gradients(shares[0], norm, next_edges(), parameter_type, wanted(), results);
  return results;
}

void NormBackward::gradients(const at::Tensor& grad, const Tensors& kept, Wanted wanted,
                             autograd::variable_list& results) const {
  norm_gradients({grad, kept[kKeptMask], {}, call.act, call.slope}, saved(kept), {},
                 parameter_type, wanted, results);
}

void watch_as_stock(readers::Watch& watch, Act act, bool inplace, const at::Tensor& x,
                    const at::Tensor& out) {
  // Stock's smooth activations save what its hardtanh does.
  const int formula = act == Act::kRelu        ? Formulas::code<Relu>()
                      : act == Act::kLeakyRelu ? Formulas::code<LeakyRelu>()
                                               : Formulas::code<Hardtanh>();
  if (act != Act::kNone) watch_as_stock(watch, formula, inplace, x, out, {});
}

void serve_norms(c10::Device device, bool served) { norm_devices[device] = served; }

// Unlike the other ops, this one has no Python twin with the same bits and the same
// saved tensors. So it stays under a dispatch mode, which a checkpoint may need.
bool is_norm_served(const at::Tensor& x) {
  return is_plain(x) && norm_devices[x.device()] && kernel_type(x.scalar_type()) &&
         thread_is_untraced();
}

at::Tensor try_norm(NormInputs in, bool training, double momentum, double eps,
                    std::string_view activation, double slope, bool inplace,
                    const std::shared_ptr<NormLayer>& layer) {
  // Stock's group norm saves this copy, so the original may be overwritten.
  if (in.groups && is_norm_served(in.x))
    in.x = in.x.contiguous(in.x.suggest_memory_format());
  const Act act = act_named(activation);
  const auto parameter_type =
      takes(in, training, eps, act) ? type_of_parameters(in) : std::nullopt;
  if (!parameter_type) return {};
  const NormCall call = norm_call(in.x, in.groups, training, momentum, eps, act, slope);
  const auto learns = [](const at::Tensor& t) {
    return t.defined() && t.requires_grad();
  };
  const bool record = is_recording() && (learns(in.x) || learns(in.weight) ||
                                         learns(in.bias) || learns(in.residual));
  // A frozen norm is affine, so its backward needs nothing of x but the slope.
  const bool keeps_weight = training || learns(in.weight);
  const bool keeps_input = keeps_weight || is_smooth(call.act);
  const bool keeps_mask =
      record && call.act != Act::kNone && (in.residual.defined() || !keeps_input);

  decltype(make_node<NormBackward>()) node;
  if (record) {
    node = make_node<NormBackward>();
    node->set_next_edges(
        autograd::collect_next_edges(in.x, in.weight, in.bias, in.residual));
  }
  const Order order = norm_order(in.x);
  at::Tensor out, statistics, mask;
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    std::tie(out, statistics, mask) = call_norm_operator(in, call, keeps_mask);
  }
  if (layer) layer->ran = true;
  if (layer && call.act != Act::kNone) layer->activated = true;
  if (!record) return out;

  if (call.act == Act::kNone) node->layer = layer;
  // A GPU would stall if its checksum were read, so there a smooth activation is
  // stock's.
  if (node->layer && keeps_input && out.is_cpu() && layer->may_feed_smooth())
    node->checksum = checksum_of(out);
  node->call = call;
  node->parameter_type = *parameter_type;
  const at::Tensor none;
  Backward::attach(node, out, false,
                   {statistics, keeps_input ? in.x : none,
                    keeps_weight ? in.weight : none, keeps_mask ? mask : none,
                    keeps_mask || !keeps_input ? order_tensor(order) : none});
  watch_as_stock(node->watch, call.act, inplace, none, out);
  for (const at::Tensor& t :
       {keeps_input ? none : in.x, keeps_weight ? none : in.weight, in.mean, in.var})
    node->watch.add_input(t);
  return out;
}

}  // namespace safe_ops
