#pragma once

#include <string>

namespace safe_ops {

// Overrides "relu" or "leaky_relu", in and out of place, in the dispatcher, or undoes
// it.
void set_patched(const std::string& name, bool patched);

}  // namespace safe_ops
