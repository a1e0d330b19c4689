// What both extension modules need in order to call Python.
#pragma once

#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

namespace safe_ops {

// Runs work under the GIL, and carries a Python error through the dispatcher and the
// autograd engine with its type intact.
template <class Work>
void with_python(Work&& work) {
  const py::gil_scoped_acquire gil;
  try {
    work();
  } catch (py::error_already_set& error) {
    error.restore();
    python_error carried;
    carried.persist();
    throw carried;
  }
}

}  // namespace safe_ops
