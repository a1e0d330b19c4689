#include "../kernels/cuda/stream.h"

#include <c10/cuda/CUDAStream.h>

namespace safe_ops::cuda {

void* current_stream() { return c10::cuda::getCurrentCUDAStream().stream(); }

void launch_failed(const char* reason) {
  TORCH_CHECK(false, "safe_ops: a CUDA kernel did not launch: ", reason);
}

}  // namespace safe_ops::cuda
