// Shows a write that nothing has heard of, at the cost of reading the bytes.
#pragma once

#include <ATen/ops/_assert_async.h>

#include <array>
#include <bit>
#include <cstring>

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
  // The lanes are independent, so that this runs at the speed of memory.
  using Lanes = std::array<uint64_t, 8>;

  static uint64_t mixed(uint64_t state, uint64_t word) {
    return std::rotl((state ^ word) * 0x9e3779b97f4a7c15, 29);
  }

  static uint64_t hash(const char* bytes, int64_t count) {
    Lanes lanes{}, words;
    const auto add = [&](const char* block, size_t size) {
      std::memcpy(words.data(), block, size);
#pragma GCC unroll 8
      for (size_t i = 0; i < lanes.size(); ++i) lanes[i] = mixed(lanes[i], words[i]);
    };
    constexpr int64_t kBlock = sizeof(Lanes);
    for (; count >= kBlock; count -= kBlock, bytes += kBlock) add(bytes, kBlock);
    words = {};
    add(bytes, count);
    uint64_t all = 0;
    for (const uint64_t lane : lanes) all = mixed(all, lane);
    return all;
  }

  Span span_;
  uint64_t on_host_ = 0;
  at::Tensor on_device_;
};

}  // namespace safe_ops::saved
