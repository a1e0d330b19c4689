// The part of a storage that a tensor sees.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>

namespace safe_ops::saved {

// Null for a tensor with none, such as a sparse one.
inline c10::StorageImpl* storage_of(const at::TensorBase& t) {
  return t.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

// A range of bytes.
struct Span {
  int64_t begin = 0, end = 0;

  int64_t size() const { return end - begin; }
  bool meets(const Span& s) const {
    return std::max(begin, s.begin) < std::min(end, s.end);
  }
  bool holds(const Span& s) const { return begin <= s.begin && s.end <= end; }
  Span with(const Span& s) const {
    if (!size() || !s.size()) return size() ? *this : s;
    return {std::min(begin, s.begin), std::max(end, s.end)};
  }
};

struct Region {
  at::ScalarType type = at::kByte;
  int64_t offset = 0;
  at::DimVector sizes, strides;
  Span span;
  int64_t bytes = 0;  // An expanded dimension counts once.

  Region() = default;
  explicit Region(Span s)
      : offset(s.begin), sizes{s.size()}, strides{1}, span(s), bytes(s.size()) {}

  // All of the storage, unless the tensor is plainly strided.
  static Region of(const at::TensorBase& t) {
    const c10::TensorImpl* impl = t.unsafeGetTensorImpl();
    if (t.is_nested() || t.is_quantized() || impl->is_python_dispatch() ||
        impl->has_symbolic_sizes_strides() || t.layout() != c10::kStrided)
      return Region(Span{0, storage_of(t)->sym_nbytes().maybe_as_int().value_or(0)});
    Region r;
    r.type = t.scalar_type();
    r.offset = t.storage_offset();
    r.sizes = at::DimVector(t.sizes());
    r.strides = at::DimVector(t.strides());
    if (t.numel() == 0) return r;
    int64_t last = 0, count = 1;
    for (size_t d = 0; d < r.sizes.size(); ++d) {
      last += (r.sizes[d] - 1) * r.strides[d];
      if (r.strides[d]) count *= r.sizes[d];
    }
    r.span = {r.offset * r.item(), (r.offset + last + 1) * r.item()};
    r.bytes = count * r.item();
    return r;
  }

  int64_t item() const { return int64_t(c10::elementSize(type)); }

  bool operator==(const Region& r) const {
    return type == r.type && offset == r.offset && sizes == r.sizes &&
           strides == r.strides;
  }

  // True only if every byte of r is one of these.
  bool covers(const Region& r) const {
    if (*this == r) return true;
    if (!span.holds(r.span)) return false;
    int64_t reached = 1;  // Dimensions that tile it join up, from the innermost out.
    for (size_t round = 0; round < sizes.size(); ++round)
      for (size_t d = 0; d < sizes.size(); ++d)
        if (strides[d] == reached && sizes[d] > 1) reached *= sizes[d];
    return reached * item() == span.size();
  }

  // False only if they share no byte. Two column ranges of a matrix interleave, but are
  // apart modulo the stride of its rows.
  bool may_overlap(const Region& r) const {
    if (!span.meets(r.span)) return false;
    for (const Region* source : {this, &r}) {
      for (const int64_t stride : source->strides) {
        const int64_t period = stride * source->item();
        if (period == 0) continue;
        const int64_t gap = ((r.span.begin - span.begin) % period + period) % period;
        if (width(period) <= gap && gap + r.width(period) <= period) return false;
      }
    }
    return true;
  }

  // This region of memory that starts at byte `base` of the original storage.
  at::Tensor view(c10::Storage memory, int64_t base = 0, bool expanded = false) const {
    const auto key = c10::computeDispatchKey(type, c10::kStrided, memory.device());
    at::Tensor t = at::detail::make_tensor<c10::TensorImpl>(
        std::move(memory), c10::DispatchKeySet(key), c10::scalarTypeToTypeMeta(type));
    at::DimVector shape = sizes;
    for (size_t d = 0; d < shape.size() && !expanded; ++d)
      if (strides[d] == 0 && shape[d] > 1) shape[d] = 1;
    t.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides,
                                                   offset - base / item());
    return t;
  }

 private:
  // How far it reaches once steps of a whole period are left out.
  int64_t width(int64_t period) const {
    int64_t reach = item();
    for (size_t d = 0; d < sizes.size(); ++d)
      if (strides[d] * item() % period) reach += (sizes[d] - 1) * strides[d] * item();
    return reach;
  }
};

}  // namespace safe_ops::saved
