// Tells whether a recomputation draws the random numbers that its forward drew.
//
// While a guard exists, each draw notes the state in which it found its generator. A
// recomputation that replays its noise finds only states noted since its forward began.
#pragma once

#include <ATen/Context.h>
#include <ATen/SequenceNumber.h>

#include <unordered_map>

#include "hash.h"
#include "lock.h"
#include "memory.h"
#include "schemas.h"
#include "stale_reads.h"

namespace safe_ops::saved::draws {

inline std::atomic<int> guards{0};
inline thread_local int64_t count = 0;

// That of the op's generator, or else the default one of its first tensor's device.
inline at::Generator generator_of(c10::ArrayRef<c10::IValue> arguments) {
  std::optional<c10::Device> device;
  for (const c10::IValue& value : arguments) {
    if (value.isGenerator() && value.toGenerator().defined())
      return value.toGenerator();
    each_tensor(value,
                [&](const at::Tensor& t) { device = device.value_or(t.device()); });
  }
  if (!device || !(device->is_cpu() || device->is_cuda())) return {};
  return at::globalContext().defaultGenerator(*device);
}

inline uint64_t state_of(at::Generator generator) {
  const Unobserved unobserved;
  const std::lock_guard lock(generator.mutex());
  try {
    const at::Tensor state = generator.get_state();
    return hash(static_cast<const char*>(state.const_data_ptr()), state.nbytes());
  } catch (const c10::Error&) {  // A CUDA graph is being captured.
    return 0;
  }
}

// Some ops that may draw do not, such as attention with no dropout.
inline void around(c10::ArrayRef<c10::IValue> arguments,
                   c10::function_ref<void()> run) {
  constexpr size_t kMostStates = 1 << 17;  // In each of two generations.
  // For each state, the sequence number that came next when it was last met.
  static auto& noted = *new std::array<std::unordered_map<uint64_t, int64_t>, 2>;
  const at::Generator generator = guards ? generator_of(arguments) : at::Generator();
  if (!generator.defined()) return run();
  const uint64_t before = state_of(generator);
  run();
  if (before == state_of(generator)) return;
  ++count;
  int64_t latest = -1;
  {
    const Lock lock;
    for (const auto& states : noted)
      if (states.contains(before)) latest = std::max(latest, states.at(before));
    if (noted[0].size() == kMostStates) noted[1] = std::exchange(noted[0], {});
    if (stale_reads::is_replayed(latest))
      return void(noted[0][before] =
                      std::max<int64_t>(latest, at::sequence_number::peek()));
  }
  stale_reads::note_other_noise();
}

}  // namespace safe_ops::saved::draws
