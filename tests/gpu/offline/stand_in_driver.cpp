// Stands in for the CUDA driver, with the signatures of its own header, and for the two
// functions of torch that name the current device and stream. It runs the host build of
// each kernel, and returns the driver's errors for what the driver would refuse.
#include <cuda.h>
#include <cxxabi.h>
#include <elf.h>

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "../../kernels/host_grid.h"

namespace {
using namespace safe_ops::cuda;

using Run = bool (*)(int64_t blocks, void** parameters);

std::map<std::string, Run>& bodies() {
  static std::map<std::string, Run> all;
  return all;
}

template <class Body>
bool run_grid(int64_t blocks, void** parameters) {
  const Body& body = *static_cast<Body*>(parameters[0]);
  const int64_t threads = *static_cast<int64_t*>(parameters[1]);
  HostGrid::run(blocks, body, threads);
  return threads == body.threads() && blocks == safe_ops::ceil_div(threads, kBlock);
}

template <class Body>
const bool kKnown = [] {
  std::string name =
      abi::__cxa_demangle(typeid(Body).name(), nullptr, nullptr, nullptr);
  std::replace_if(name.begin(), name.end(), [](char c) { return !isalnum(c); }, '_');
  return bodies().emplace(name, run_grid<Body>).second;
}();

struct ListingGrid {
  static int multiprocessors() { return 0; }

  template <class Body>
  static bool run(int64_t, const Body&, int64_t) {
    return kKnown<Body>;
  }
};

thread_local std::vector<CUcontext> contexts;
}  // namespace

struct CUctx_st {
  int device;
};
struct CUmod_st {
  CUcontext context;
  std::string image;
};
struct CUfunc_st {
  CUcontext context;
  Run run;
};

extern "C" {

const void* listed = &Launcher<ListingGrid>::kernels;

// The tests set and read these.
struct State {
  int64_t device, stream, next_error, launches, modules, most_threads, last_device,
      last_stream, architecture[2], multiprocessors;
} state;

int64_t context_depth() { return contexts.size(); }

int aoti_torch_get_current_device_index(int32_t* device) {
  return *device = state.device, 0;
}

int aoti_torch_get_current_cuda_stream(int32_t device, void** stream) {
  return *stream = reinterpret_cast<void*>(state.stream + device), 0;
}

CUresult cuInit(unsigned flags) {
  return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : nullptr;
  return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = 100 + ordinal;
  return ordinal < 2 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = state.multiprocessors;
  return attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
             ? CUDA_SUCCESS
             : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  static CUctx_st primary[] = {{0}, {1}};
  if (device != 100 && device != 101) return CUDA_ERROR_INVALID_DEVICE;
  return *context = &primary[device - 100], CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return *context = contexts.empty() ? nullptr : contexts.back(), CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return contexts.push_back(context), CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  return *context = contexts.back(), contexts.pop_back(), CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (state.next_error) return CUresult(std::exchange(state.next_error, 0));
  const auto& elf = *static_cast<const Elf64_Ehdr*>(image);
  if (elf.e_machine != EM_CUDA) return CUDA_ERROR_INVALID_IMAGE;
  state.architecture[contexts.back()->device] =
      elf.e_flags >> (elf.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 0xff;
  ++state.modules;
  *module =
      new CUmod_st{contexts.back(), {static_cast<const char*>(image), elf.e_shoff}};
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const std::string section = std::string(".text.") + name + '\0';
  if (module->image.find(section) == std::string::npos || !bodies().count(name))
    return CUDA_ERROR_NOT_FOUND;
  return *function = new CUfunc_st{module->context, bodies()[name]}, CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y,
                        unsigned grid_z, unsigned threads, unsigned block_y,
                        unsigned block_z, unsigned shared, CUstream stream,
                        void** parameters, void** extra) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (contexts.back() != function->context) return CUDA_ERROR_INVALID_HANDLE;
  if (state.next_error) return CUresult(std::exchange(state.next_error, 0));
  if (!blocks || threads != kBlock || grid_y * grid_z * block_y * block_z != 1 ||
      shared || extra || !function->run(blocks, parameters))
    return CUDA_ERROR_INVALID_VALUE;
  ++state.launches;
  state.most_threads = std::max(state.most_threads, int64_t{blocks} * threads);
  state.last_device = function->context->device;
  state.last_stream = reinterpret_cast<int64_t>(stream);
  return CUDA_SUCCESS;
}
}
