// The checks that stand between a tensor and a kernel.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/util/accumulate.h>

#include "cpu_launch.h"
#include "primitives.h"

namespace safe_ops {

inline PerDevice<const Kernels*> loaded;

// The kernels of a tensor's device, with that device current for as long as this lives.
class Device {
 public:
  explicit Device(const at::Tensor& lead) : device_(lead.device()) {
    kernels_ = lead.is_cpu() || lead.is_cuda() ? loaded[device_].load() : nullptr;
    TORCH_CHECK(kernels_, "safe_ops: no native kernels are loaded for ", device_);
    if (!lead.is_cpu()) guard_.reset_device(device_);
  }

  const Kernels* operator->() const { return kernels_; }
  bool is_grid() const { return kernels_ != &cpu::kernels; }

  void check(const char* name, const at::Tensor& t, at::ScalarType type,
             int64_t count) const {
    TORCH_CHECK(t.defined(), "safe_ops: ", name, " is missing");
    TORCH_CHECK(t.device() == device_, "safe_ops: ", name, " is on ", t.device(),
                ", not on ", device_);
    TORCH_CHECK(t.scalar_type() == type && t.numel() == count, "safe_ops: ", name,
                " must hold ", count, " elements of type ", type, ", but holds ",
                t.numel(), " of type ", t.scalar_type());
    TORCH_CHECK(t.is_non_overlapping_and_dense(), "safe_ops: ", name, " must be dense");
    TORCH_CHECK(count == 0 || (t.storage_offset() + count) * t.element_size() <=
                                  int64_t(t.storage().nbytes()),
                "safe_ops: the storage of ", name, " is too small; was it freed?");
  }

  DType check_values(const char* name, const at::Tensor& t,
                     at::IntArrayRef shape) const {
    const auto type = kernel_type(t.scalar_type());
    TORCH_CHECK(type, "safe_ops: no kernel takes type ", t.scalar_type());
    check(name, t, t.scalar_type(), c10::multiply_integers(shape));
    return *type;
  }

 private:
  c10::Device device_;
  const Kernels* kernels_;
  c10::OptionalDeviceGuard guard_;
};

}  // namespace safe_ops
