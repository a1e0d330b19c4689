// Launches the CUDA kernels through the driver, from cubins that NVRTC has made. It
// reads no header of CUDA's, so it builds where there is no toolkit.
#include <cxxabi.h>
#include <dlfcn.h>
#include <pybind11/pybind11.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <stdexcept>
#include <typeinfo>
#include <vector>

#include "grid.h"

namespace safe_ops::cuda {
namespace {

[[noreturn]] void fail(const std::string& reason) {
  throw std::runtime_error("safe_ops: a CUDA kernel did not launch: " + reason);
}

struct Entry {
  std::string type, symbol;
  size_t bytes;
};

std::vector<Entry>& entries() {
  static auto& all = *new std::vector<Entry>;
  return all;
}

size_t enter(const std::type_info& body, size_t bytes) {
  char* type = abi::__cxa_demangle(body.name(), nullptr, nullptr, nullptr);
  Entry entry{type, type, bytes};
  free(type);
  for (char& c : entry.symbol) c = isalnum(c) ? c : '_';
  entries().push_back(std::move(entry));
  return entries().size() - 1;
}

// Each body that the launcher mentions enters itself when the library is loaded.
template <class Body>
const size_t kEntry = enter(typeid(Body), sizeof(Body));

// A function of a library. Every one that is used here returns 0 or an error's number.
template <class... Args>
struct Function {
  Function(const std::string& library, const char* name) : name(name) {
    void* handle = dlopen(library.c_str(), RTLD_LAZY);
    call = reinterpret_cast<int (*)(Args...)>(handle ? dlsym(handle, name) : nullptr);
    if (!call) fail(dlerror());
  }

  const char* name;
  int (*call)(Args...);
};

// The kernels of one GPU.
class Driver {
 public:
  Driver(const std::string& driver, const std::string& torch, int index,
         const std::string& cubin)
      : cuda_(driver), torch_(torch), cubin_(cubin), index_(index) {}

  int multiprocessors() {
    if (!is_loaded_) load();
    return multiprocessors_;
  }

  void launch(size_t entry, int64_t blocks, void** parameters) {
    if (blocks > INT32_MAX) fail("the tensor is too large for one grid");
    void* stream = nullptr;
    if (current_stream_.call(index_, &stream))
      fail("torch names no stream on device " + std::to_string(index_));
    if (!is_loaded_) load();
    const Current current(*this, context_);
    run(launch_, kernels_[entry], unsigned(blocks), 1, 1, kBlock, 1, 1, 0, stream,
        parameters, nullptr);
  }

 private:
  // A thread of the autograd engine may have no context yet.
  class Current {
   public:
    Current(const Driver& driver, void* context) : driver_(driver) {
      void* found = nullptr;
      driver.run(driver.get_context_, &found);
      if (found != context) driver.run(driver.push_context_, pushed_ = context);
    }
    ~Current() {
      if (pushed_) driver_.pop_context_.call(&pushed_);
    }

   private:
    const Driver& driver_;
    void* pushed_ = nullptr;
  };

  template <class F, class... Args>
  void run(const F& function, Args... args) const {
    const int error = function.call(args...);
    if (!error) return;
    const char* text = nullptr;
    describe_.call(error, &text);
    fail(std::string(function.name) + ": " +
         (text ? text : "error " + std::to_string(error)));
  }

  void load() {
    const std::lock_guard lock(loading_);
    if (is_loaded_) return;
    int device = 0;
    void* module = nullptr;
    run(init_, 0u);
    run(get_device_, &device, index_);
    run(get_attribute_, &multiprocessors_, kMultiprocessorCount, device);
    run(retain_context_, &context_, device);
    const Current current(*this, context_);
    run(load_module_, &module, cubin_.data());
    kernels_.resize(entries().size());
    for (size_t i = 0; i < entries().size(); ++i)
      run(get_function_, &kernels_[i], module, entries()[i].symbol.c_str());
    is_loaded_ = true;
  }

  static constexpr int kMultiprocessorCount =
      16;  // Of the driver's CUdevice_attribute.
  const std::string cuda_, torch_, cubin_;
  const int index_;
  int multiprocessors_ = 0;
  Function<int32_t, void**> current_stream_{torch_,
                                            "aoti_torch_get_current_cuda_stream"};
  Function<unsigned> init_{cuda_, "cuInit"};
  Function<int, const char**> describe_{cuda_, "cuGetErrorString"};
  Function<int*, int> get_device_{cuda_, "cuDeviceGet"};
  Function<int*, int, int> get_attribute_{cuda_, "cuDeviceGetAttribute"};
  Function<void**, int> retain_context_{cuda_, "cuDevicePrimaryCtxRetain"};
  Function<void**> get_context_{cuda_, "cuCtxGetCurrent"};
  Function<void*> push_context_{cuda_, "cuCtxPushCurrent_v2"};
  Function<void**> pop_context_{cuda_, "cuCtxPopCurrent_v2"};
  Function<void**, const void*> load_module_{cuda_, "cuModuleLoadData"};
  Function<void**, void*, const char*> get_function_{cuda_, "cuModuleGetFunction"};
  Function<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
           void*, void**, void**>
      launch_{cuda_, "cuLaunchKernel"};
  std::mutex loading_;
  std::atomic<bool> is_loaded_{false};
  void* context_ = nullptr;
  std::vector<void*> kernels_;
};

// By device. They are never destroyed, since a launch may be under way.
std::array<std::atomic<Driver*>, 128> opened{};
std::atomic<int (*)(int32_t*)> current_device{nullptr};

struct DriverGrid {
  static Driver& current() {
    int32_t index = -1;
    if (current_device.load()(&index) || size_t(index) >= opened.size() ||
        !opened[index])
      fail("no kernels are loaded for device " + std::to_string(index));
    return *opened[index];
  }
  static int multiprocessors() { return current().multiprocessors(); }

  template <class Body>
  static void run(int64_t blocks, Body body, int64_t threads) {
    void* parameters[] = {&body, &threads};
    current().launch(kEntry<Body>, blocks, parameters);
  }
};

// What NVRTC is to compile: an entry point for each body that can be launched.
std::string entry_points() {
  std::string source =
      "#include \"kernels/cuda/grid.h\"\nusing namespace safe_ops::cuda;\n";
  for (const auto& [type, symbol, bytes] : entries()) {
    source += "static_assert(sizeof(" + type + ") == " + std::to_string(bytes) + ");\n";
    source += "extern \"C\" __global__ void __launch_bounds__(kBlock, Block<" + type +
              ">::kLeastResident) " + symbol + "(const " + type +
              " body, int64_t threads) {\n";
    source += "  run_thread(body, threads);\n}\n";
  }
  return source;
}

// The address of one device's kernels. torch's CUDA library knows the current device
// and stream. The device is not touched before its kernels are first used.
uintptr_t open_driver(const std::string& driver, const std::string& torch, int device,
                      const std::string& cubin) {
  current_device =
      Function<int32_t*>(torch, "aoti_torch_get_current_device_index").call;
  opened.at(device) = new Driver(driver, torch, device, cubin);
  return uintptr_t(&Launcher<DriverGrid>::kernels);
}

}  // namespace
}  // namespace safe_ops::cuda

PYBIND11_MODULE(safe_ops_launcher, module) {
  module.def("entry_points", safe_ops::cuda::entry_points);
  module.def("open_driver", safe_ops::cuda::open_driver);
}
