// What the CUDA kernels need from torch. With this, nvcc reads no torch header.
#pragma once

namespace safe_ops::cuda {

// The current stream of the current device. The caller holds the device guard.
void* current_stream();

[[noreturn]] void launch_failed(const char* reason);

}  // namespace safe_ops::cuda
