// Memory order, as in _kernels/layout.py. An order lists dimensions, outermost first.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <numeric>

namespace safe_ops {

using Order = at::DimVector;

inline Order usual_order(int64_t dims) {
  Order order(dims);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

inline Order order_of(const at::Tensor& t) {
  Order order = usual_order(t.dim());
  if (t.is_contiguous()) return order;
  const auto strides = t.strides();
  std::stable_sort(order.begin(), order.end(),
                   [&](int64_t a, int64_t b) { return strides[a] > strides[b]; });
  return order;
}

inline at::DimVector dense_strides(at::IntArrayRef sizes, const Order& order) {
  at::DimVector strides(sizes.size());
  int64_t step = 1;
  for (auto d = order.rbegin(); d != order.rend(); ++d) {
    strides[*d] = step;
    step *= std::max<int64_t>(sizes[*d], 1);
  }
  return strides;
}

// [outer, size, inner], of a tensor that is dense in this order.
inline std::array<int64_t, 3> lines_in(at::IntArrayRef sizes, int64_t dim,
                                       const Order& order) {
  std::array<int64_t, 3> lines{1, sizes[dim], 1};
  int side = 0;
  for (const int64_t d : order) d == dim ? side = 2 : lines[side] *= sizes[d];
  return lines;
}

inline at::Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides,
                           const at::Tensor& like, at::ScalarType type) {
  if (like.is_cpu()) return at::detail::empty_strided_cpu(sizes, strides, type);
  return at::empty_strided(sizes, strides, like.options().dtype(type));
}

inline at::Tensor new_bytes(int64_t count, const at::Tensor& like) {
  return allocate({count}, {1}, like, at::kByte);
}

inline at::Tensor empty_in_order(const at::Tensor& like, const Order& order) {
  return allocate(like.sizes(), dense_strides(like.sizes(), order), like,
                  like.scalar_type());
}

// Without the repeats of an expanded dimension. Call it below autograd.
inline at::Tensor unexpanded(at::Tensor t) {
  for (int64_t d = 0; d < t.dim(); ++d)
    if (t.stride(d) == 0 && t.size(d) > 1) t = t.narrow(d, 0, 1);
  return t;
}

// Whether a chain of pointwise ops on t gives the strides that one op does.
inline bool is_settled(const at::Tensor& t) {
  if (std::ranges::all_of(t.sizes(), [](int64_t size) { return size > 1; }))
    return !std::ranges::count(t.strides(), 0);
  const bool is_planar = t.is_contiguous() || t.dim() != 4;
  return t.strides().equals(
      dense_strides(t.sizes(), is_planar ? usual_order(t.dim()) : Order{0, 2, 3, 1}));
}

inline bool is_in_order(const at::Tensor& t, const Order& order) {
  const auto wanted = dense_strides(t.sizes(), order);
  for (int64_t d = 0; d < t.dim(); ++d)
    if (t.size(d) > 1 && t.stride(d) != wanted[d]) return t.numel() == 0;
  return true;
}

// t itself if it is dense in this order, or else a copy that is.
inline at::Tensor in_order(const at::Tensor& t, const Order& order) {
  return is_in_order(t, order) ? t : empty_in_order(t, order).copy_(t);
}

}  // namespace safe_ops
