#include "grid.h"
#include "stream.h"

namespace safe_ops::cuda {

template <class Body>
__global__ void __launch_bounds__(kBlock, Block<Body>::kLeastResident)
    kernel(const Body body, int64_t threads) {
  run_thread(body, threads);
}

struct DeviceGrid {
  static int multiprocessors() {
    int device = 0, count = 0;
    if (cudaGetDevice(&device) ||
        cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device))
      launch_failed(cudaGetErrorString(cudaGetLastError()));
    return count;
  }

  template <class Body>
  static void run(int64_t blocks, const Body& body, int64_t threads) {
    if (blocks > INT32_MAX) launch_failed("the tensor is too large for one grid");
    const auto stream = static_cast<cudaStream_t>(current_stream());
    kernel<<<unsigned(blocks), kBlock, 0, stream>>>(body, threads);
    if (const cudaError_t error = cudaGetLastError())
      launch_failed(cudaGetErrorString(error));
  }
};

}  // namespace safe_ops::cuda

extern "C" __attribute__((visibility("default"))) const void* safe_ops_cuda_kernels() {
  return &safe_ops::cuda::Launcher<safe_ops::cuda::DeviceGrid>::kernels;
}
