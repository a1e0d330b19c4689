#include "../bindings.h"
#include "cpu_launch.h"
#include "heap.h"
#include "primitives.h"

namespace safe_ops {
void bind_autograd(py::module_& module);

// Python gives a kernel its geometry as the shape of a contiguous tensor.
static at::DimVector shape_of(const at::Tensor& t) {
  TORCH_CHECK(t.is_contiguous(), "safe_ops: a kernel needs contiguous tensors");
  return at::DimVector(t.sizes());
}
}  // namespace safe_ops

PYBIND11_MODULE(safe_ops_cpu, module) {
  using namespace safe_ops;
  using Optional = std::optional<at::Tensor>;
  const auto kernel = [&](const char* name, auto function) {
    module.def(name, torch::wrap_pybind_function_no_gil(function));
  };
  kernel("map", [](std::string_view formula, double a, double b, const at::Tensor& x,
                   const Optional& other, int64_t repeat, const at::Tensor& out,
                   const Optional& mask) {
    map({code_of(formula), a, b}, x, other.value_or(at::Tensor()), repeat, out,
        mask.value_or(at::Tensor()));
  });
  kernel("pack", [](const at::Tensor& flags, bool invert, const at::Tensor& mask) {
    pack(flags, invert, mask);
  });
  kernel("argmax", [](const at::Tensor& x, const at::Tensor& index) {
    argmax(x, shape_of(x), index);
  });
  kernel("put", [](const at::Tensor& out, const at::Tensor& index, double value) {
    put(out, shape_of(out), index, value);
  });
  kernel("pool", [](const at::Tensor& x, const Window& window, bool relu,
                    const at::Tensor& out, const at::Tensor& places) {
    pool(x, {window, shape_of(x), shape_of(out)}, relu, out, places);
  });
  kernel("unpool", [](const at::Tensor& grad, const at::Tensor& places,
                      const Window& window, const at::Tensor& out) {
    unpool(grad, places, {window, shape_of(out), shape_of(grad)}, out);
  });
  kernel("fold", [](const at::Tensor& places, int64_t bits, const at::Tensor& packed,
                    bool unfolds) { fold(places, bits, packed, unfolds); });

  kernel("norm", [](std::string_view act, double a, double b, int source,
                    double momentum, double eps, int64_t samples, int64_t group,
                    bool is_backward, const std::array<Optional, 13>& given) {
    const auto at = [&](int i) { return given[i].value_or(at::Tensor()); };
    const at::DimVector shape = shape_of(given[0].value());
    TORCH_CHECK(shape.size() == 3, "safe_ops: a norm has three dimensions");
    (is_backward ? norm_backward : norm)(
        {{shape[0], shape[1], shape[2]},
         {code_of(act), a, b},
         Source(source),
         momentum,
         eps,
         samples,
         group},
        {at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7), at(8), at(9), at(10),
         at(11), at(12)});
  });

  module.def("formulas", [] {
    py::dict table;
    for (int code = 0; code < Formulas::kCount; ++code) {
      const Traits& t = traits_of(code);
      const char* gate = t.gate == Gate::kNone   ? nullptr
                         : t.gate == Gate::kPass ? "pass"
                                                 : "block";
      table[t.name] = py::dict(
          py::arg("backward") = traits_of(t.backward).name, py::arg("gate") = gate,
          py::arg("activation") = t.sets_bit, py::arg("binary") = t.binary,
          py::arg("smooth") = t.smooth, py::arg("follows_norm") = t.follows_norm);
    }
    return table;
  });
  module.def("allocate_without_slivers", allocate_without_slivers);
  module.def("instruction_set", cpu::instruction_set);
  module.def("set_kernels", [](const std::string& device, uintptr_t address) {
    return uintptr_t(
        set_kernels(c10::Device(device), reinterpret_cast<const Kernels*>(address)));
  });
  bind_autograd(module);
}
