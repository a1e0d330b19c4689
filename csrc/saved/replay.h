// How a result can be made again.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <functional>

namespace safe_ops::saved {

// Runs the op again. It may overwrite its first input, if that is its own.
using Replay =
    std::function<at::Tensor(std::vector<at::Tensor>& inputs, bool owns_first)>;

struct Made {
  at::Tensor out;
  Replay replay;  // Empty if it cannot be run again.
  std::vector<at::Tensor>
      extras;                // Other results, which the replay takes after the inputs.
  bool is_copy = false;      // Of its one input, value for value.
  bool bumps_after = false;  // The op has yet to move the result's version.
};

}  // namespace safe_ops::saved
