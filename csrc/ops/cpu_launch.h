#pragma once

#include <ATen/core/Generator.h>

#include "../kernels/kernels.h"

namespace safe_ops::cpu {

extern const Kernels kernels;

// Sets each flag with probability p, advancing the generator as stock's serial loop
// does.
void bernoulli(const at::Generator& generator, double p, uint8_t* flags, int64_t count);

// The instruction set in use: "avx512", "avx2", "neon" or "plain".
const char* instruction_set();

}  // namespace safe_ops::cpu
