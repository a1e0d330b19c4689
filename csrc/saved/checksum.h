// Shows a write that nothing has heard of, at the cost of reading the bytes.
#pragma once

#include <ATen/ops/_assert_async.h>

#include "../hash.h"
#include "memory.h"

namespace safe_ops::saved {

class Checksum {
 public:
  Checksum() = default;
  Checksum(const c10::Storage& memory, Span span) : span_(span) {
    if (!span.size()) return;
    if (memory.device().is_cpu()) {
      on_host_ =
          hash(static_cast<const char*>(memory.data()) + span.begin, span.size());
      return;
    }
    const Unobserved unobserved;
    const bool has_words = span.begin % 8 == 0 && span.end % 8 == 0;
    const at::Tensor bytes = Region(span).view(memory);
    on_device_ = has_words ? bytes.view(at::kLong).sum() : bytes.sum();
  }

  // Reading a GPU's answer would stall it, so there the check fails on the device.
  void verify(const c10::Storage& memory) const {
    constexpr const char* kMessage =
        "one of the variables needed for gradient computation has been modified by an "
        "inplace operation: recompute() was to rebuild a tensor from one that has been "
        "written outside PyTorch's ops, as through DLPack, a pointer or a mapped file. "
        "Make that write after backward, or run this without recompute().";
    const Checksum present(memory, span_);
    TORCH_CHECK(present.on_host_ == on_host_, kMessage);
    if (!on_device_.defined()) return;
    const Unobserved unobserved;
    at::_assert_async(present.on_device_.eq(on_device_), kMessage);
  }

 private:
  Span span_;
  uint64_t on_host_ = 0;
  at::Tensor on_device_;
};

}  // namespace safe_ops::saved
