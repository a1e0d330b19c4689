// The saved-tensor hooks of protect(), and the barrier's records as Python sees them.
#include <torch/csrc/autograd/graph_task.h>

#include "../bindings.h"
#include "barrier.h"

namespace safe_ops {
namespace {

using guard::Ledger;
using guard::Saved;
using guard::State;

py::object& locate_writer =
    *new py::object;  // Never destroyed: Python may be gone first.

guard::Writer ask_python() {
  // A worker thread of OpenMP or gloo has no Python stack, and must not wait for the
  // GIL.
  if (!Py_IsInitialized() || !PyGILState_GetThisThreadState()) return {};
  const py::gil_scoped_acquire gil;
  const py::error_scope keep_pending_error;
  return std::make_from_tuple<guard::Writer>(
      locate_writer().cast<std::tuple<int64_t, bool, bool, bool>>());
}

bool is_parameter_object(const at::Tensor& t) {
  const at::TensorBase& base = t.is_view() ? t._base() : t;
  const auto object = py::reinterpret_steal<py::object>(THPVariable_Wrap(base));
  return PyObject_TypeCheck(object.ptr(),
                            reinterpret_cast<PyTypeObject*>(ParameterClass));
}

std::unique_ptr<Saved> watch(py::handle tensor, const std::shared_ptr<Ledger>& ledger,
                             bool keep_alive) {
  if (!THPVariable_Check(tensor.ptr())) return nullptr;
  const at::Tensor& t = THPVariable_Unpack(tensor.ptr());
  if (!Saved::can_watch(t)) return nullptr;
  auto record = Saved::watch(t, ledger, keep_alive);
  // A frozen parameter requires no gradient, and shows only by its class.
  if (record && !record->is_parameter && record->producer < 0)
    record->is_parameter = is_parameter_object(t);
  return record;
}

// The hooks are bare C functions, and a record travels in a capsule: on a small model,
// pybind11's calls and instances would cost more than the barrier itself.
struct Hooks {
  std::shared_ptr<Ledger> ledger;
  py::object slow_pack, slow_unpack;
};
constexpr char kRecord[] = "safe_ops.saved";

Saved* record_in(PyObject* object) {
  if (!PyCapsule_IsValid(object, kRecord)) return nullptr;
  return static_cast<Saved*>(PyCapsule_GetPointer(object, kRecord));
}

const Hooks& hooks_in(PyObject* capsule) {
  return *static_cast<Hooks*>(PyCapsule_GetPointer(capsule, nullptr));
}

PyObject* pack_hook(PyObject* self, PyObject* tensor) {
  HANDLE_TH_ERRORS
  const Hooks& hooks = hooks_in(self);
  auto record = watch(tensor, hooks.ledger, true);
  if (!record) return PyObject_CallOneArg(hooks.slow_pack.ptr(), tensor);
  return PyCapsule_New(record.release(), kRecord,
                       [](PyObject* capsule) { delete record_in(capsule); });
  END_HANDLE_TH_ERRORS
}

PyObject* unpack_hook(PyObject* self, PyObject* packed) {
  HANDLE_TH_ERRORS
  Saved* record = record_in(packed);
  if (record && record->is_quiet()) {
    // Many backward kernels ask for a writable pointer only to read. After the last
    // use of a saved tensor that need not cost a copy.
    if (!torch::autograd::get_current_graph_task_keep_graph()) record->unwatch();
    return THPVariable_Wrap(record->live());
  }
  const py::handle owner(packed);
  const py::object argument =
      record ? py::cast(record, py::return_value_policy::reference_internal, owner)
             : py::reinterpret_borrow<py::object>(owner);
  return PyObject_CallOneArg(hooks_in(self).slow_unpack.ptr(), argument.ptr());
  END_HANDLE_TH_ERRORS
}

py::tuple make_hooks(std::shared_ptr<Ledger> ledger, py::object slow_pack,
                     py::object slow_unpack) {
  static PyMethodDef pack{"pack", pack_hook, METH_O},
      unpack{"unpack", unpack_hook, METH_O};
  const py::capsule self(
      new Hooks{std::move(ledger), std::move(slow_pack), std::move(slow_unpack)},
      [](void* hooks) { delete static_cast<Hooks*>(hooks); });
  const auto bound = [&](PyMethodDef& method) {
    return py::reinterpret_steal<py::object>(PyCFunction_New(&method, self.ptr()));
  };
  return py::make_tuple(bound(pack), bound(unpack));
}

}  // namespace

void bind_guard(py::module_& module) {
  module.def("start_barrier", [](py::object locate) {
    locate_writer = std::move(locate);
    guard::find_writer = ask_python;
    guard::listen_to_inplace_ops();
  });
  module.def("now", guard::now);
  module.def("watch", watch);
  module.def("make_hooks", make_hooks);

  py::class_<Ledger, std::shared_ptr<Ledger>>(module, "Ledger", py::module_local())
      .def(py::init<>())
      .def("note_blind_spot", [](Ledger& ledger) { ledger.has_blind_spot = true; })
      .def("totals", [](const Ledger& ledger) {
        py::dict totals;
        for (const auto& [site, total] : ledger.totals())
          totals[py::int_(site)] = py::make_tuple(total.count, total.bytes);
        return totals;
      });

  py::class_<Saved>(module, "Saved", py::module_local())
      .def("live", &Saved::live)
      .def("copy", &Saved::copy)
      .def("version_moved", &Saved::version_moved)
      .def("version_unexplained", &Saved::version_unexplained)
      .def("state", [](const Saved& saved) { return int(saved.state.load()); })
      .def("facts",
           [](const Saved& s) {
             return py::make_tuple(
                 py::tuple(py::cast(at::IntArrayRef(s.sizes).vec())),
                 py::tuple(py::cast(at::IntArrayRef(s.strides).vec())), s.is_parameter,
                 s.requires_grad, s.producer, s.next_node, s.storage_id());
           })
      .def_readonly("saved_at", &Saved::saved_at)
      .def_readonly("copied_at", &Saved::copied_at)
      .def_readonly("site", &Saved::site);
}

}  // namespace safe_ops
