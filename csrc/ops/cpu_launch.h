#pragma once

#include "../kernels/kernels.h"

namespace safe_ops::cpu {

extern const Kernels kernels;

// The instruction set in use: "avx512", "avx2", "neon" or "plain".
const char* instruction_set();

}  // namespace safe_ops::cpu
