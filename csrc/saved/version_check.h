// Stock's check of a saved tensor, which hooks switch off, in stock's words.
#pragma once

#include <torch/csrc/autograd/function.h>

namespace safe_ops::saved {

class VersionCheck {
 public:
  explicit VersionCheck(const at::Tensor& t)
      : counter_(t.unsafeGetTensorImpl()->version_counter()),
        version_(counter_.current_version()),
        options_(t.options()),
        output_(t.output_nr()) {
    if (!t.is_nested() && !t.unsafeGetTensorImpl()->has_symbolic_sizes_strides())
      sizes_ = at::DimVector(t.sizes());
    if (t.grad_fn()) producer_ = t.grad_fn()->name();
  }

  bool holds() const { return counter_.current_version() == version_; }

  void enforce() const {
    TORCH_CHECK(
        holds(),
        "one of the variables needed for gradient computation has been modified by an "
        "inplace operation: [torch.",
        options_.device().is_cpu()
            ? ""
            : c10::DeviceTypeName(options_.device().type(), true) + ".",
        c10::typeMetaToScalarType(options_.dtype()), "Tensor ", at::IntArrayRef(sizes_),
        "]",
        producer_.empty()
            ? ""
            : c10::str(", which is output ", output_, " of ", producer_, ","),
        " is at version ", counter_.current_version(), "; expected version ", version_,
        " instead. Hint: safe_ops.diagnose() finds the line.");
  }

 private:
  c10::VariableVersion counter_;
  uint32_t version_;
  at::TensorOptions options_;
  int64_t output_;
  at::DimVector sizes_;
  std::string producer_;
};

}  // namespace safe_ops::saved
