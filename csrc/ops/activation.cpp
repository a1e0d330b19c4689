// The C++ twin of safe_ops/_ops/autograd.py.
#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/native_dropout.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <bit>
#include <cfloat>

#include "backward.h"
#include "fill.h"
#include "operators.h"

namespace safe_ops {
namespace {

// Up to this size, writing out a broadcast addend costs less than a call from Python.
constexpr int64_t kMostSpeltOut = 1 << 16;

// How stock's op behaves, as describe_stock() has been told.
enum class Saved { kNothing, kInput, kOutput, kOperand };
enum class Strides { kPointwise, kPreserved, kContiguous, kComposite };
struct Stock {
  std::array<Saved, 2> saves;  // Out of place, and in place.
  Strides result;
  bool follows_grad;
};
std::array<Stock, Formulas::kCount> stocks{};

// The values of out, laid out as a pointwise op of (grad, out) would.
at::Tensor in_layout_of(const at::Tensor& grad, const at::Tensor& out) {
  return at::where(at::zeros({}, at::device(out.device()).dtype(at::kBool)), grad, out);
}

struct MaskBackward final : LinearBackward {
  Call call{};
  // Stock's gradient has the layout of the activation, but for some ops that of grad.
  bool follows_grad = false;

  std::vector<int64_t> settings() const override {
    return {call.formula, std::bit_cast<int64_t>(call.a), follows_grad, int64_t(live)};
  }
  NodePointer blank() const override {
    const auto node = make_node<MaskBackward>();
    node->call = call;
    node->follows_grad = follows_grad;
    node->live = live;
    return node;
  }

  std::string name() const override { return "SafeMaskBackward"; }

  at::Tensor pull(const at::Tensor& grad, const at::Tensor& bits,
                  const at::Tensor& dims) const override {
    RECORD_FUNCTION("safe_ops::apply_mask", c10::ArrayRef<const c10::IValue>{});
    const Order packed_in = read_order(dims, grad.dim());
    at::Tensor out;
    {
      const at::AutoDispatchBelowADInplaceOrView below;
      const bool spent = is_spent(grad);
      const at::Tensor dense = in_order(grad, packed_in);
      out = spent || !dense.is_same(grad) ? dense : empty_in_order(grad, packed_in);
      map(call, dense, {}, 1, out, bits.contiguous());
      if (follows_grad && !dense.is_same(grad)) out = in_layout_of(grad, out);
    }
    if (!is_recording()) return out;
    autograd::edge_list edges = anchors();
    if (edges.empty() && !grad.requires_grad()) return out;
    edges.insert(edges.begin(), autograd::impl::gradient_edge(grad));
    const auto node = make_node<MaskBackward>();
    node->call = call;
    node->set_next_edges(std::move(edges));
    attach(node, out, false, {bits, dims});
    return out;
  }

  // The kernel gives each slope. It turns infinity into zero where it selects a zero,
  // and into NaN where it multiplies by one.
  at::Tensor pull_with_stock_ops(const at::Tensor& grad, const at::Tensor& bits,
                                 const at::Tensor& dims) const override {
    const auto image_of = [&](double value) {
      const Unseen unseen;
      const auto strides = dense_strides(grad.sizes(), read_order(dims, grad.dim()));
      const at::Tensor t =
          allocate(grad.sizes(), strides, bits, at::toOpMathType(grad.scalar_type()));
      map(call, t.fill_(value), {}, 1, t, bits.contiguous());
      return t;
    };
    const at::Tensor is_blocked = image_of(INFINITY).eq(0);
    const at::Tensor scaled =
        call.formula == Formulas::code<Select>() ? grad : grad.mul(image_of(1));
    const at::Tensor out = at::where(is_blocked, 0, scaled).to(grad.scalar_type());
    return follows_grad ? in_layout_of(grad, out) : out;
  }
};

bool takes(const at::Tensor& x, const Call& call, const at::Tensor& operand) {
  if (!is_served(x) || is_expanded(x)) return false;
  // Python knows which constants overflow which type.
  const double largest = x.scalar_type() == at::kHalf       ? 65504
                         : x.scalar_type() == at::kBFloat16 ? 0x1.fep127
                                                            : FLT_MAX;
  for (const double constant : {call.a, call.b})
    if (!(std::abs(constant) <= largest || std::isinf(constant))) return false;
  const Traits& traits = traits_of(call.formula);
  if (!traits.binary && traits.gate == Gate::kNone) return !operand.defined();
  if (!operand.defined() || !is_plain(operand) || operand.device() != x.device())
    return false;
  if (!at::is_expandable_to(operand.sizes(), x.sizes())) return false;
  if (!traits.binary) return operand.scalar_type() == at::kBool;
  return operand.scalar_type() == x.scalar_type() &&
         (operand.sizes() == x.sizes() || x.numel() <= kMostSpeltOut);
}

// A tensor with the strides of stock's result, or undefined if Python must find those.
at::Tensor empty_result(const at::Tensor& x, Strides strides) {
  if (strides == Strides::kComposite && !is_settled(x)) return {};
  if (strides != Strides::kPreserved || is_settled(x)) {
    if (strides == Strides::kContiguous || x.is_contiguous())
      return empty_in_order(x, usual_order(x.dim()));
    if (x.is_contiguous(at::MemoryFormat::ChannelsLast))
      return empty_in_order(x, {0, 2, 3, 1});
  }
  const at::AutoDispatchBelowADInplaceOrView below;
  return at::empty_like(x);
}

}  // namespace

void describe_stock(std::string_view formula, std::optional<std::string> saves,
                    std::optional<std::string> saves_in_place, std::string_view result,
                    bool follows_grad) {
  const auto read = [](const std::optional<std::string>& name) {
    return name == "input"     ? Saved::kInput
           : name == "output"  ? Saved::kOutput
           : name == "operand" ? Saved::kOperand
                               : Saved::kNothing;
  };
  stocks[code_of(formula)] = {{read(saves), read(saves_in_place)},
                              result == "preserved"    ? Strides::kPreserved
                              : result == "contiguous" ? Strides::kContiguous
                              : result == "composite"  ? Strides::kComposite
                                                       : Strides::kPointwise,
                              follows_grad};
}

void watch_as_stock(readers::Watch& watch, int formula, bool inplace,
                    const at::Tensor& x, const at::Tensor& out,
                    const at::Tensor& operand) {
  const Saved saved = stocks[formula].saves[inplace];
  if (saved == Saved::kOutput) watch.add_output(out);
  if (saved == Saved::kInput) watch.add_input(x);
  if (saved == Saved::kOperand) watch.add_input(operand);
}

at::Tensor try_activate(const at::Tensor& x, const Call& call, bool inplace,
                        const at::Tensor& operand, const at::Tensor* saved) {
  if (!takes(x, call, operand)) return {};
  const Traits& traits = traits_of(call.formula);
  const at::Tensor other = traits.binary ? operand : at::Tensor();
  const bool record = is_recording() &&
                      (x.requires_grad() || (other.defined() && other.requires_grad()));
  if (inplace && !can_write(x, other, record)) return {};
  const Stock& stock = stocks[call.formula];
  const at::Tensor out = inplace ? x : empty_result(x, stock.result);
  if (!out.defined()) return {};

  RECORD_FUNCTION(inplace ? "safe_ops::activate_" : "safe_ops::activate",
                  (std::array<c10::IValue, 2>{x, operand}),
                  at::sequence_number::peek());
  const Order order = order_of(out);
  const bool fills = record && call.formula == Formulas::code<MaskedFill>();
  const at::Tensor own_flags = fills ? flags_to_keep(x, operand) : at::Tensor();
  NodePointer node;
  if (own_flags.defined()) {
    node = fill_backward(own_flags.sizes());
  } else if (record) {
    const auto masked = make_node<MaskBackward>();
    masked->call = {traits.backward, call.a, call.a};
    masked->follows_grad =
        stock.follows_grad || (traits.binary && inplace && x.is_view());
    masked->live = 1 + other.defined();
    masked->inputs_are_anchors = traits.anchored;
    node = masked;
  }
  if (record) {
    node->set_next_edges(other.defined() ? autograd::collect_next_edges(x, other)
                                         : autograd::collect_next_edges(x));
  }

  const at::Tensor saved_order =
      record && !own_flags.defined() ? order_tensor(order) : at::Tensor();
  at::Tensor gate, kept;
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    if (own_flags.defined()) kept = new_bytes(ceil_div(own_flags.numel(), 8), x);
    if (traits.gate != Gate::kNone)
      gate = spread_mask(operand, traits.gate == Gate::kBlock, x.sizes(), order, kept);
    const at::Tensor mask = call_map(call, x, other, gate, out, record);
    if (!kept.defined()) kept = mask;
  }
  if (!record) return out;
  Backward::attach(node, out, inplace, {kept, saved_order});
  watch_as_stock(static_cast<Backward&>(*node).watch, call.formula, inplace, x, out,
                 saved ? *saved : operand);
  return out;
}

at::Tensor try_native_dropout(const at::Tensor& x, double p) {
  if (!is_served(x) || !is_recording() || !x.requires_grad()) return {};
  const auto node = make_node<MaskBackward>();
  node->call = {Formulas::code<Dropout>(), 1 / (1 - p), 1 / (1 - p)};
  node->follows_grad = stocks[node->call.formula].follows_grad;
  node->set_next_edges(autograd::collect_next_edges(x));
  at::Tensor out, mask;
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    std::tie(out, mask) = at::native_dropout(x, p, true);
    mask = spread_mask(mask, false, x.sizes(), order_of(out), {});
  }
  Backward::attach(node, out, false, {mask, order_tensor(order_of(out))});
  return out;
}

}  // namespace safe_ops
