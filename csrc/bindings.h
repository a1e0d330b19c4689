// Each part of the extension adds its own functions to the module.
#pragma once

#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

namespace safe_ops {

void bind_autograd(py::module_& module);
void bind_guard(py::module_& module);

}  // namespace safe_ops
