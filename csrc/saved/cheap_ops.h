// The ops of torch's that recompute() may run twice, and how each is replayed.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

namespace safe_ops::saved {

class CheapOp {
 public:
  // Null unless it is pointwise or is named, and draws no random numbers. Dropout may,
  // since it returns its mask.
  static std::shared_ptr<const CheapOp> find(const c10::OperatorHandle& op,
                                             const std::set<std::string>& named);
  // Calls run, which runs the op on the stack, and records the recipe of its result.
  void record(torch::jit::Stack& stack, c10::function_ref<void()> run) const;

  enum class Kind { kPlain, kClone, kCast, kBatchNorm, kDropout };
  Kind kind;
  c10::OperatorHandle op, functional;  // They differ if it works in place.
};

}  // namespace safe_ops::saved
