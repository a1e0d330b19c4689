// The ops of torch's that recompute() may run twice, and how each is replayed.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <map>

namespace safe_ops::saved {

// The name of each op that safe_ops/_saved/cheap_ops.py allows, and of its replay.
using Replays = std::map<std::string, std::string>;

// A replay by other ops rests on details of torch's, so it is checked on the first
// calls of each kind. count is of those that agreed, and is negative once one has not.
constexpr int kAgreements = 3;
bool agrees(int& count, const at::Tensor& out, c10::function_ref<at::Tensor()> replay);

class CheapOp {
 public:
  // Null if the op is not cheap.
  static std::shared_ptr<const CheapOp> find(const c10::OperatorHandle& op,
                                             const Replays& replays);
  // Calls run, which runs the op on the stack, and records the recipe of its result.
  void record(torch::jit::Stack& stack, c10::function_ref<void()> run) const;

  enum class Kind { kPlain, kClone, kCast, kBatchNorm, kDropout, kMap, kFusedNorm };
  Kind kind;
  c10::OperatorHandle op, functional;  // They differ if it works in place.
};

}  // namespace safe_ops::saved
