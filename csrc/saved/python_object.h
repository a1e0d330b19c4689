// A C++ value as a Python object. pybind11 lists each of its instances in a table,
// which costs several times more than this, and one is made for every saved tensor.
#pragma once

#include "../bindings.h"

namespace safe_ops::saved {

template <class T>
struct PythonObject {
  PyObject head;
  T value;

  static inline PyTypeObject* type = nullptr;

  // The name must be a literal, since the type keeps it.
  static py::handle define(const char* name) {
    const destructor destroy = [](PyObject* self) {
      of(self).~T();
      PyObject_Free(self);
      Py_DECREF(type);
    };
    PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(destroy)}, {}};
    PyType_Spec spec{name, sizeof(PythonObject), 0, Py_TPFLAGS_DISALLOW_INSTANTIATION,
                     slots};
    type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
    if (!type) throw py::error_already_set();
    return reinterpret_cast<PyObject*>(type);
  }

  // function takes the object as a py::handle, and then the method's arguments.
  template <class Function>
  static void add_method(const char* name, Function function) {
    const py::handle cls = reinterpret_cast<PyObject*>(type);
    cls.attr(name) = py::cpp_function(function, py::is_method(cls));
  }

  static PyObject* make(T&& given) {
    auto* made = PyObject_New(PythonObject, type);
    if (made) new (&made->value) T(std::move(given));
    return reinterpret_cast<PyObject*>(made);
  }
  static bool holds(py::handle object) { return Py_IS_TYPE(object.ptr(), type); }
  static T& of(py::handle object) {
    TORCH_CHECK_TYPE(holds(object), "safe_ops: expected a ", type->tp_name);
    return reinterpret_cast<PythonObject*>(object.ptr())->value;
  }
};

}  // namespace safe_ops::saved
