// Shows a write that nothing has heard of, at the cost of reading the bytes.
#pragma once

#include <ATen/ops/_assert_async.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <torch/csrc/autograd/graph_task.h>

#include "hash.h"
#include "memory.h"

namespace safe_ops::saved {

// Reading a GPU's answer would stall it, so there the check fails on the device.
class Checksum {
 public:
  using Checks = std::vector<std::pair<const Checksum*, c10::Storage>>;
  static inline bool treats_cpu_as_gpu = false;  // For tests.

  Checksum() = default;
  Checksum(const c10::Storage& memory, Span span) : span_(span) {
    if (!span.size()) return;
    const Unobserved unobserved;
    if (memory.device().is_cpu() && !treats_cpu_as_gpu) {
      on_host_ = hashed(memory);
    } else {
      on_device_ = summands(memory).sum();
    }
  }

  bool is_on_device() const { return on_device_.defined(); }

  void verify(const c10::Storage& memory) const {
    if (!is_on_device()) {
      TORCH_CHECK(!span_.size() || hashed(memory) == on_host_, kMessage);
    } else if (verified_in_ < 0 || verified_in_ != running_backward()) {
      const Unobserved unobserved;
      at::_assert_async(summands(memory).sum().eq(on_device_), kMessage);
    }
  }

  // One assertion for many checksums of one device. It stands for each of them until
  // the running backward ends. Small tensors are joined, to share a launch.
  static void verify_together(const Checks& checks) {
    constexpr size_t kMostJoinedBytes = 16 << 20;
    if (checks.empty()) return;
    const Unobserved unobserved;
    std::vector<at::Tensor> expected, found, waiting;
    size_t bytes = 0;
    const auto add_waiting = [&] {
      if (!waiting.empty()) found.push_back(at::cat(waiting).sum());
      waiting.clear(), bytes = 0;
    };
    for (const auto& [checksum, memory] : checks) {
      expected.push_back(checksum->on_device_);
      const at::Tensor values = checksum->summands(memory);
      if (values.itemsize() == 1 || 4 * values.nbytes() > kMostJoinedBytes) {
        found.push_back(values.sum());
        continue;
      }
      if (bytes + values.nbytes() > kMostJoinedBytes) add_waiting();
      waiting.push_back(values), bytes += values.nbytes();
    }
    add_waiting();
    at::_assert_async(at::stack(found).sum().eq(at::stack(expected).sum()), kMessage);
    for (const auto& check : checks) check.first->verified_in_ = running_backward();
  }

 private:
  static constexpr char kMessage[] =
      "safe_ops.recompute() cannot rebuild a tensor: it, or one that it is made from, "
      "was modified by an inplace operation outside PyTorch's ops, as through a "
      "pointer. "
      "Write after backward, or run this without recompute().";
  static_assert(sizeof(kMessage) <= 255, "CUDA's _assert_async takes no more");

  static int running_backward() { return torch::autograd::get_current_graph_task_id(); }

  uint64_t hashed(const c10::Storage& memory) const {
    return hash(static_cast<const char*>(memory.data()) + span_.begin, span_.size());
  }
  at::Tensor summands(const c10::Storage& memory) const {
    const at::Tensor bytes = Region(span_).view(memory);
    return span_.begin % 8 == 0 && span_.end % 8 == 0 ? bytes.view(at::kLong) : bytes;
  }

  Span span_;
  uint64_t on_host_ = 0;
  at::Tensor on_device_;
  mutable int verified_in_ = -1;
};

}  // namespace safe_ops::saved
