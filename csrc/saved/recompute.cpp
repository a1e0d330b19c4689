// The hooks of recompute(), as Python sees them.
#include <torch/csrc/DynamicTypes.h>

#include "../bindings.h"
#include "dropped.h"
#include "listener.h"
#include "lock.h"
#include "python_object.h"
#include "softmax.h"
#include "watch.h"

namespace safe_ops::saved {
namespace {

// With no history, which would make a cycle. It shares the version counter.
at::Tensor alias_of(const at::Tensor& t) {
  return t.unsafeGetTensorImpl()->is_python_dispatch() ? t.detach() : t.tensor_data();
}

// A tensor that is kept as stock keeps it, with the check that hooks switch off.
struct Checked {
  explicit Checked(const at::Tensor& t)
      : tensor(t.is_view() || t.grad_fn() ? alias_of(t) : t), check(t) {}

  const at::Tensor& unpack() const {
    check.enforce();
    return tensor;
  }
  int64_t storage() const { return int64_t(storage_of(tensor)); }

  at::Tensor tensor;
  VersionCheck check;
};

using CheckedObject = PythonObject<Checked>;
using DroppedObject = PythonObject<std::shared_ptr<Dropped>>;

// Each of these two gets a guard's hook, or None, as self.

PyObject* drop(PyObject* inner, PyObject* tensor) {
  HANDLE_TH_ERRORS
  const at::Tensor& t = THPVariable_Unpack(tensor);
  if (auto dropped = Dropped::attempt(t))
    return DroppedObject::make(std::move(dropped));
  return inner == Py_None ? CheckedObject::make(Checked(t))
                          : PyObject_CallOneArg(inner, tensor);
  END_HANDLE_TH_ERRORS
}

PyObject* bring_back(PyObject* inner, PyObject* packed) {
  HANDLE_TH_ERRORS
  PyObject* tensor = nullptr;
  if (DroppedObject::holds(packed)) {
    Dropped& dropped = *DroppedObject::of(packed);
    if (inner == Py_None) dropped.check();  // Otherwise a guard sees to its readers.
    at::Tensor t;
    {
      const py::gil_scoped_release no_gil;
      t = dropped.unpack();
    }
    tensor = THPVariable_Wrap(std::move(t));
  } else {
    tensor = inner == Py_None ? THPVariable_Wrap(CheckedObject::of(packed).unpack())
                              : PyObject_CallOneArg(inner, packed);
  }
  if (tensor && THPVariable_Check(tensor))
    softmax::note_unpacked(THPVariable_Unpack(tensor));
  return tensor;
  END_HANDLE_TH_ERRORS
}

}  // namespace

void bind_recompute(py::module_& module) {
  using Storages = std::vector<std::pair<int64_t, int64_t>>;
  module.attr("Checked") = CheckedObject::define("safe_ops.Checked");
  module.attr("Checked").attr("tensor") =
      py::module_::import("builtins")
          .attr("property")(py::cpp_function(
              [](py::handle self) { return CheckedObject::of(self).tensor; }));
  CheckedObject::add_method("storages", [](py::handle self) {
    const Checked& kept = CheckedObject::of(self);
    return kept.storage() ? Storages{{kept.storage(), kept.tensor.storage().nbytes()}}
                          : Storages();
  });
  CheckedObject::add_method("allow_overwrite", [](py::handle self) {
    Checked& kept = CheckedObject::of(self);
    kept = Checked(kept.unpack().detach().clone());
  });
  module.attr("Dropped") = DroppedObject::define("safe_ops.Dropped");
  DroppedObject::add_method(
      "storages", [](py::handle self) { return DroppedObject::of(self)->storages(); });
  DroppedObject::add_method("allow_overwrite", [](py::handle self) {
    DroppedObject::of(self)->allow_overwrite();
  });
  DroppedObject::add_method("take", [](py::handle self, bool is_last) {
    Dropped& held = *DroppedObject::of(self);
    const py::gil_scoped_release no_gil;
    return held.take(is_last);
  });
  module.def("hold", [](const at::Tensor& t) -> py::object {
    auto held = Dropped::hold(t);
    if (!held) return py::none();
    return py::reinterpret_steal<py::object>(DroppedObject::make(std::move(held)));
  });
  module.def("learn_slices", [](py::handle whole, py::handle slice) {
    const c10::Storage part = torch::createStorage(slice.ptr());
    if (part.data_ptr().get_context() ==
        torch::createStorage(whole.ptr()).unsafeGetStorageImpl())
      slice_deleter = part.data_ptr().get_deleter();
  });

  module.def("dropping_hooks", [](py::handle pack, py::handle unpack) {
    static PyMethodDef methods[] = {{"drop", drop, METH_O},
                                    {"bring_back", bring_back, METH_O}};
    const auto bound = [](PyMethodDef* method, py::handle self) {
      return py::reinterpret_steal<py::object>(PyCFunction_New(method, self.ptr()));
    };
    return std::pair(bound(methods, pack), bound(methods + 1, unpack));
  });
  module.def("operator_names", [] {
    std::vector<std::string> names;
    for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames())
      if (name.name.starts_with("aten::") || name.name.starts_with("safe_ops::"))
        names.push_back(c10::toString(name));
    return names;
  });
  module.def("hear_cheap_ops", [](const std::map<std::string, std::string>& replays,
                                  const std::array<int64_t, 5>& given) {
    limits = {given[0], given[1], given[2], given[3], given[4]};
    listener::hear_cheap_ops(replays);
  });
  module.def("treat_cpu_as_gpu", [](bool does) { Checksum::treats_cpu_as_gpu = does; });
  module.def("tally", [] { return tally; });
  module.def("hear_softmax", softmax::install);
  module.def("start_recording", contents::start);
  module.def("stop_recording", contents::stop);
  module.def("before_resize", [](py::handle object) {
    const c10::Storage storage = torch::createStorage(object.ptr());
    const Lock lock;
    contents::forget(storage.unsafeGetStorageImpl());
    if (const auto watch = Watch::find(storage.unsafeGetStorageImpl()))
      watch->copy_sources();
  });
}

}  // namespace safe_ops::saved
