#include "norm.h"

#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>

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

bool takes(const NormInputs& in, const NormOptions& options) {
  const bool trains = options.training;
  const double eps = options.eps;
  const at::Tensor &x = in.x, &residual = in.residual;
  if (!(trains ? eps > 0 : eps >= 0) || (trains && x.numel() == x.size(1)) ||
      (options.groups && !takes_groups(x, options.groups)))
    return false;
  if (in.mean.defined() != in.var.defined() ||
      !(trains || in.mean.defined() || options.kind == NormKind::kFrozen))
    return false;
  for (const at::Tensor* running : {&in.mean, &in.var}) {
    if (running->defined() &&
        (running->requires_grad() ||
         (trains && running->is_inference() && !c10::InferenceMode::is_enabled())))
      return false;
  }
  const at::DimVector planes{options.groups ? x.size(0) : 1, x.size(1)};
  if (in.addend.defined() &&
      !(x.dim() > 2 && is_plain(in.addend) && in.addend.device() == x.device() &&
        at::is_expandable_to(in.addend.sizes(), planes)))
    return false;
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
         (is_plain(residual) && residual.sizes() == x.sizes() &&
          residual.scalar_type() == x.scalar_type() &&
          residual.device() == x.device() &&
          (has_results_strides(residual) || !std::ranges::count(x.sizes(), 1)));
}

// A CPU transposes a row at a time, within its cache, in half the time of one copy.
at::Tensor contiguous(const at::Tensor& t) {
  if (!t.is_cpu() || t.dim() < 4 || t.stride(1) != 1 ||
      std::ranges::count(t.sizes().slice(1), 1))
    return t.contiguous();
  return t.movedim(1, -2).contiguous().movedim(-2, 1).contiguous();
}

// Stock's group and instance norms save such a copy, so the original may be written.
at::Tensor as_stock_saves(const at::Tensor& x, const NormOptions& options) {
  if (options.kind != NormKind::kInstance || x.is_contiguous() || options.keeps_layout)
    return options.groups ? x.contiguous(x.suggest_memory_format()) : x;
  // With an activation at hand, the layout changes last. Backward then has no need to.
  if (options.act.formula == kNoActivation.formula) return contiguous(x);
  return x.clone(x.suggest_memory_format());
}

struct NormBackward final : Backward {
  NormCall call{};
  at::ScalarType parameter_type{};
  bool is_marked = false;  // It is of a layer that fuse() has marked, and runs alone.

  std::string name() const override {
    return call.is_batch_norm() ? "SafeBatchNormActBackward"
                                : "SafeGroupNormActBackward";
  }
  std::vector<int64_t> settings() const override {
    const auto bits = [](double value) { return std::bit_cast<int64_t>(value); };
    return {call.act.formula,    bits(call.act.a), bits(call.act.b), int(call.source),
            int(parameter_type), call.group,       bits(call.eps),   call.has_addend};
  }
  NodePointer blank() const override {
    const auto node = make_node<NormBackward>();
    node->call = call;
    node->parameter_type = parameter_type;
    return node;
  }
  void gradients(const at::Tensor& grad, const Tensors& kept, Wanted wanted,
                 autograd::variable_list& results) const override {
    norm_gradients(grad,
                   {call, parameter_type, kept[0], kept[1], kept[2], kept[3], kept[4],
                    next_edges()},
                   wanted, results);
  }
};

bool is_marked_norm(const NodePointer& pointer) {
  const autograd::Node* node = pointer.get();
  return node && typeid(*node) == typeid(NormBackward) &&
         static_cast<const NormBackward*>(node)->is_marked;
}

}  // namespace

// Only the graph decides this, so that a checkpoint's second run chooses as its first.
bool follows_marked_norm(const at::Tensor& x) {
  const NodePointer maker = x.is_view() ? nullptr : x.grad_fn();
  return is_marked_norm(maker) ||
         (maker && is_sum(*maker.get()) &&
          std::ranges::any_of(maker->next_edges(), is_marked_norm,
                              &autograd::Edge::function));
}

void serve_norms(c10::Device device, bool served) { norm_devices[device] = served; }

bool is_norm_served(const at::Tensor& x) {
  return is_served_under_modes(x) && norm_devices[x.device()];
}

at::Tensor try_norm(NormInputs in, const NormOptions& options) {
  if (!is_norm_served(in.x) || in.x.dim() < 2 || !in.x.numel()) return {};
  const auto learns = [](const at::Tensor& t) {
    return t.defined() && t.requires_grad();
  };
  const bool record =
      is_recording() && (learns(in.x) || learns(in.weight) || learns(in.bias) ||
                         learns(in.residual) || learns(in.addend));
  // Backward can find the slope again from x, which is right only while x is exact and
  // unwritten. So it does that only where stock's gradient depends on x as well.
  const bool finds_slope = options.training && options.saves_exactly &&
                           (learns(in.x) || learns(in.weight) || learns(in.addend)) &&
                           !in.residual.defined();
  const bool is_activated = options.act.formula != kNoActivation.formula;
  const bool keeps_mask = record && is_activated && !finds_slope;
  const bool is_frozen = options.kind == NormKind::kFrozen;
  if ((keeps_mask && Formulas::is_smooth(options.act.formula)) ||
      (is_frozen && learns(in.weight)))
    return {};
  in.x = as_stock_saves(in.x, options);
  const auto parameter_type =
      takes(in, options) ? type_of_parameters(in) : std::nullopt;
  if (!parameter_type) return {};

  decltype(make_node<NormBackward>()) node;
  if (record) {
    node = make_node<NormBackward>();
    node->set_next_edges(
        autograd::collect_next_edges(in.x, in.weight, in.bias, in.residual, in.addend));
  }
  const NormCall call = norm_call(in.x, options.groups, options.training,
                                  options.momentum, options.eps, options.act);
  const bool is_instance = options.kind == NormKind::kInstance;
  at::Tensor out, statistics, mask;
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    std::tie(out, statistics, mask) =
        call_norm_operator(in, call, options.groups, keeps_mask);
    if (is_instance && !options.keeps_layout && !out.is_contiguous())
      out = contiguous(out);
  }
  if (!record) return out;

  node->call = call;
  node->call.has_addend = in.addend.defined();
  node->parameter_type = *parameter_type;
  node->is_marked = options.is_marked && !is_activated;
  // With fixed statistics and a frozen weight the norm is affine, and needs neither.
  const bool keeps_input = options.training || learns(in.weight);
  const at::Tensor none;
  Backward::attach(
      node, out, false,
      {statistics, keeps_input ? in.x : none,
       keeps_input && !is_instance ? in.weight
                                   : none,  // Stock's instance norm copies it.
       keeps_mask ? mask : none,
       keeps_mask || !keeps_input ? order_tensor(norm_order(in.x)) : none});
  watch_as_stock(node->watch, call.act.formula, options.inplace, none, out, none);
  if (is_frozen) return out;  // Stock's product and sum save none of these.
  for (const at::Tensor& t :
       {keeps_input ? none : in.x, keeps_input ? none : in.weight, in.mean, in.var})
    node->watch.add_input(t);
  return out;
}

}  // namespace safe_ops
