// How an op tells recompute() that its result can be made again. Both libraries read
// this.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <functional>

namespace safe_ops {

// Runs the op again. It may overwrite its first input, if that is its own.
using Replay =
    std::function<at::Tensor(std::vector<at::Tensor>& inputs, bool owns_first)>;

struct Made {
  at::Tensor out;
  Replay replay;  // Empty if it cannot be run again.
  std::vector<at::Tensor>
      extras;            // Other results, which the replay takes after the inputs.
  bool is_copy = false;  // Of its one input, value for value.
};

// Calls run once. While this thread is recording, run is told to fill in the replay.
using Recorder = void (*)(at::TensorList inputs, c10::function_ref<Made(bool)> run);

}  // namespace safe_ops
