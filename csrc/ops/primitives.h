// The kernels on tensors. Each call checks types, devices and sizes itself, so that no
// caller can make a kernel leave its memory. Dense tensors are read in memory order.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <atomic>
#include <optional>
#include <string_view>

#include <c10/util/accumulate.h>

#include "../kernels/kernels.h"

namespace safe_ops {

// A value for the CPU, and one for each GPU.
template <class T>
class PerDevice {
 public:
  std::atomic<T>& operator[](c10::Device device) {
    return values_.at(device.is_cpu() ? 0 : std::max<int>(device.index(), 0) + 1);
  }

 private:
  std::array<std::atomic<T>, 129> values_{};
};

// Returns the earlier ones. A test may give the CPU an emulated grid.
const Kernels* set_kernels(c10::Device device, const Kernels* kernels);

std::optional<DType> kernel_type(at::ScalarType type);

struct Traits {
  const char* name;
  Gate gate;
  bool sets_bit, binary, anchored, smooth, follows_norm;
  int backward;
};
const Traits& traits_of(int formula);
int code_of(std::string_view formula);

// other and mask may be undefined where the formula does without them.
void map(const Call& call, const at::Tensor& x, const at::Tensor& other, int64_t repeat,
         const at::Tensor& out, const at::Tensor& mask);
void pack(const at::Tensor& flags, bool invert, const at::Tensor& mask);

// shape is [outer, size, inner], of x or out. index is [outer, k, inner].
// If it is asked to, argmax returns a copy of x where it can make one in the same pass.
at::Tensor argmax(const at::Tensor& x, at::IntArrayRef shape, const at::Tensor& index,
                  bool copies = false);
void put(const at::Tensor& out, at::IntArrayRef shape, const at::Tensor& index,
         double value);

// Kernel, stride, padding and dilation, each as (height, width).
using Window = std::array<std::array<int64_t, 2>, 4>;
struct Pooling {
  Window window;
  at::DimVector large, small;  // Each is [planes, height, width, channels].

  bool suits_gpu() const {
    return window[3][0] == 1 && window[3][1] == 1 &&
           c10::multiply_integers(large) < 1 << 30 &&
           c10::multiply_integers(small) < 1 << 30;
  }
};
void pool(const at::Tensor& x, const Pooling& pooling, bool relu, const at::Tensor& out,
          const at::Tensor& places);
void unpool(const at::Tensor& grad, const at::Tensor& places, const Pooling& pooling,
            const at::Tensor& out);
void fold(const at::Tensor& places, int64_t bits, const at::Tensor& packed,
          bool unfolds);

// A fused norm, on tensors of the shape [samples * outer, channels, inner].
// kernels/norm.h says what each one is, and which may be undefined.
struct NormCall {
  std::array<int64_t, 3> shape;
  Call act;
  Source source;
  double momentum, eps;
  int64_t samples = 1, group = 1;
  bool has_addend = false;

  bool is_batch_norm() const { return samples == 1 && group == 1; }
  int64_t mask_bytes(const at::Tensor& x) const;
};
struct NormTensors {
  at::Tensor x, statistics, other, weight, bias, mean, var, out, gated, grad_weight,
      grad_bias, mask, addend;
};
void norm(const NormCall& call, const NormTensors& tensors);
void norm_backward(const NormCall& call, const NormTensors& tensors);

}  // namespace safe_ops
