// The C++ twin of safe_ops/_ops/scatter.py.
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/zeros_like.h>

#include "backward.h"
#include "operators.h"

namespace safe_ops {
namespace {

at::Tensor copied(const at::Tensor& x, const Order& order) {
  const at::Tensor dense = in_order(x, order);
  if (!dense.is_same(x)) return dense;
  const at::Tensor out = empty_in_order(x, order);
  map({Formulas::code<Copy>(), 0, 0}, x, {}, 1, out, {});
  return out;
}

at::DimVector with_size(at::IntArrayRef sizes, int64_t dim, int64_t size) {
  at::DimVector changed(sizes);
  changed[dim] = size;
  return changed;
}

// An index that has lost its repeats, with an entry for each line of x again.
at::Tensor for_each_line(const at::Tensor& index, const at::Tensor& x, int64_t dim) {
  const at::DimVector shape = with_size(x.sizes(), dim, index.size(dim));
  return index.sizes().equals(shape) ? index : index.expand(shape);
}

at::ScalarType narrowest(int64_t size) {
  return size <= 1 << 8             ? at::kByte
         : size <= 1 << 15          ? at::kShort
         : size <= int64_t{1} << 31 ? at::kInt
                                    : at::kLong;
}

struct ScatterBackward final : LinearBackward {
  int64_t dim = 0;
  bool hard = false;

  std::vector<int64_t> settings() const override { return {dim, hard}; }
  NodePointer blank() const override {
    const auto node = make_node<ScatterBackward>();
    node->dim = dim;
    node->hard = hard;
    return node;
  }

  std::string name() const override { return "SafeScatterBackward"; }

  at::Tensor pull(const at::Tensor& grad, const at::Tensor& index,
                  const at::Tensor&) const override {
    if (hard) return grad;
    if (is_recording() && grad.requires_grad()) return {};
    const at::AutoDispatchBelowADInplaceOrView below;
    const Order order = usual_order(grad.dim());
    const at::Tensor out = is_spent(grad) ? in_order(grad, order) : copied(grad, order);
    put(out, lines_in(out.sizes(), dim, order),
        in_order(for_each_line(index.to(at::kLong), out, dim), order), 0);
    return out;
  }

  at::Tensor pull_with_stock_ops(const at::Tensor& grad, const at::Tensor& index,
                                 const at::Tensor&) const override {
    if (hard) return grad;
    return grad.scatter(dim, for_each_line(index.to(at::kLong), grad, dim), 0);
  }
};

// The caller's index with the kept dimension, or undefined if Python has a complaint.
at::Tensor checked(const at::Tensor& index, const at::Tensor& x, int64_t dim) {
  if (!is_plain(index) || index.device() != x.device() ||
      index.scalar_type() != at::kLong ||
      (index.dim() != x.dim() && index.dim() != x.dim() - 1))
    return {};
  const at::AutoDispatchBelowADInplaceOrView below;
  const at::Tensor whole = index.dim() == x.dim() ? index : index.unsqueeze(dim);
  if (!whole.sizes().equals(with_size(x.sizes(), dim, whole.size(dim)))) return {};
  const at::Tensor kept = unexpanded(whole).contiguous();
  if (!kept.is_cpu()) {  // Reading the answer would stall the GPU.
    at::_assert_async(kept.clamp(0, x.size(dim) - 1).eq(kept).all(),
                      "scatter_onehot: index is out of range");
    return kept;
  }
  const int64_t* first = kept.const_data_ptr<int64_t>();
  const auto is_inside = [size = x.size(dim)](int64_t at) {
    return 0 <= at && at < size;
  };
  return std::all_of(first, first + kept.numel(), is_inside) ? kept : at::Tensor();
}

}  // namespace

at::Tensor try_scatter(const at::Tensor& x, int64_t dim, const at::Tensor& given,
                       int64_t k, bool hard, bool inplace) {
  if (!is_served(x) || is_expanded(x) || !x.numel() || dim < -x.dim() || dim >= x.dim())
    return {};
  const bool record = is_recording() && x.requires_grad();
  if (inplace && !can_write(x, given, record)) return {};
  if (dim < 0) dim += x.dim();
  if (k < 1 || k > (given.defined() ? 1 : x.size(dim))) return {};
  RECORD_FUNCTION("safe_ops::scatter_onehot", (std::array<c10::IValue, 2>{x, given}),
                  at::sequence_number::peek());
  const Order order = usual_order(x.dim());
  at::Tensor index = given.defined() ? checked(given, x, dim) : given, out;
  if (given.defined() && !index.defined()) return {};
  if (!given.defined()) {
    const at::DimVector shape = with_size(x.sizes(), dim, k);
    const Order own = order_of(x);
    index = allocate(shape, dense_strides(shape, own), x, at::kLong);
    const at::AutoDispatchBelowADInplaceOrView below;
    out = argmax(in_order(x, own), lines_in(x.sizes(), dim, own), index,
                 !inplace && !hard && x.is_contiguous());
  }
  const int64_t index_bytes = index.numel() * c10::elementSize(narrowest(x.size(dim)));
  if (record && !hard && x.numel() < 8 * index_bytes) {  // A mask is smaller.
    const at::Tensor flags =
        at::zeros_like(x, at::kBool).scatter_(dim, for_each_line(index, x, dim), true);
    return try_activate(x, {Formulas::code<MaskedFill>(), 1, 0}, inplace, flags,
                        &given);
  }

  decltype(make_node<ScatterBackward>()) node;
  if (record) {
    node = make_node<ScatterBackward>();
    node->set_next_edges(autograd::collect_next_edges(x));
    node->dim = dim;
    node->hard = hard;
  }
  at::Tensor kept;  // Always a copy: the caller may overwrite an index of their own.
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    if (record && !hard) kept = index.to(narrowest(x.size(dim)), false, true);
    if (!out.defined())
      out = inplace ? x : hard ? empty_in_order(x, order) : copied(x, order);
    if (inplace) {
      call_put_ones(x, for_each_line(index, x, dim), dim, hard);
    } else {
      put(hard ? out.zero_() : out, lines_in(x.sizes(), dim, order),
          in_order(for_each_line(index, x, dim), order), 1);
    }
  }
  if (!record) return out;
  Backward::attach(node, out, inplace, {kept, {}});
  if (!hard) node->watch.add_input(given);
  return out;
}

}  // namespace safe_ops
