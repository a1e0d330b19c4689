#pragma once

#include <ATen/core/Tensor.h>

#include "../kernels/kernels.h"

namespace safe_ops::cpu {

extern const Kernels kernels;

// flags.bernoulli_(p, generator), where stock draws from its Mersenne Twister.
void bernoulli(const at::Tensor& flags, double p, std::optional<at::Generator>);

// The instruction set in use: "avx512", "avx2", "neon" or "plain".
const char* instruction_set();

}  // namespace safe_ops::cpu
