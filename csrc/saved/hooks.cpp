// The saved-tensor hooks of protect(), and the barrier's records as Python sees them.
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/graph_task.h>

#include "../bindings.h"
#include "barrier.h"
#include "engine.h"

namespace safe_ops {
namespace {

using guard::Ledger;
using guard::Saved;
using guard::State;

// Never destroyed, since Python may be gone first.
py::object& locate_writer = *new py::object;
py::object& checkpoint_file = *new py::object;

guard::Writer ask_python(bool version_moved) {
  // A worker thread of OpenMP or gloo has no Python stack, and must not wait for the
  // GIL.
  if (!Py_IsInitialized() || !PyGILState_GetThisThreadState()) return {};
  const py::gil_scoped_acquire gil;
  const py::error_scope keep_pending_error;
  return std::make_from_tuple<guard::Writer>(
      locate_writer(version_moved).cast<std::tuple<int64_t, bool, bool, bool>>());
}

bool is_parameter_object(const at::Tensor& t) {
  const py::gil_scoped_acquire gil;
  const at::TensorBase& base = t.is_view() ? t._base() : t;
  const auto object = py::reinterpret_steal<py::object>(THPVariable_Wrap(base));
  return PyObject_TypeCheck(object.ptr(),
                            reinterpret_cast<PyTypeObject*>(ParameterClass));
}

std::shared_ptr<Saved> watch(const at::Tensor& t, const std::shared_ptr<Ledger>& ledger,
                             bool keep_alive) {
  if (!Saved::can_watch(t)) return nullptr;
  auto record = Saved::watch(t, ledger, keep_alive);
  // A frozen parameter requires no gradient, and shows only by its class.
  if (record && !record->is_parameter && record->producer < 0 && t.is_floating_point())
    record->is_parameter = is_parameter_object(t);
  return record;
}

// The Python side of one pair of hooks. It can do all that the C++ side does, slowly.
struct Pair {
  std::shared_ptr<Ledger> ledger;
  c10::SafePyObject pack, unpack;
};

c10::SafePyObject keep(py::object object) {
  return {object.release().ptr(), getPyInterpreter()};
}

py::handle handle_of(const c10::SafePyObject& object) {
  return object.ptr(getPyInterpreter());
}

// Python must hear of a checkpoint's inputs, once anything has been copied since.
bool may_feed_checkpoint() {
  const auto node = torch::autograd::get_current_node();
  if (node && node->name().find("Checkpoint") != std::string::npos) return true;
  const py::gil_scoped_acquire gil;
  PyFrameObject* caller = PyEval_GetFrame();
  if (!caller) return false;
  const auto code = py::reinterpret_steal<py::object>(
      reinterpret_cast<PyObject*>(PyFrame_GetCode(caller)));
  return checkpoint_file.equal(code.attr("co_filename"));
}

// The tensor, unless something has happened that Python must judge.
at::Tensor unpack_if_quiet(Saved& record) {
  if (record.version_moved()) return {};
  const bool last_use = !torch::autograd::get_current_graph_task_keep_graph();
  if (record.state == State::kCopied && last_use && !record.may_follow_a_copy()) {
    // Batch norm's statistics, whose update is not counted as a copy.
    return record.copy().sizes() == record.sizes ? record.copy() : at::Tensor();
  }
  if (record.state != State::kWatched) return {};
  if (record.may_follow_a_copy() && may_feed_checkpoint()) return {};
  // Many backward kernels ask for a writable pointer only to read. After the last use
  // of a saved tensor that need not cost a copy.
  if (last_use) record.unwatch();
  return record.live();
}

class Hooks final : public torch::autograd::SavedVariableHooks {
 public:
  explicit Hooks(std::shared_ptr<const Pair> pair) : pair_(std::move(pair)) {}

  void call_pack_hook(const at::Tensor& tensor) override {
    if ((record_ = watch(tensor, pair_->ledger, true))) return;
    with_python([&] { snapshot_.emplace(keep(handle_of(pair_->pack)(tensor))); });
  }

  at::Tensor call_unpack_hook() override {
    at::Tensor tensor = record_ ? unpack_if_quiet(*record_) : at::Tensor();
    if (!tensor.defined())
      with_python(
          [&] { tensor = handle_of(pair_->unpack)(packed()).cast<at::Tensor>(); });
    return tensor;
  }

  std::optional<std::pair<c10::SafePyObject, c10::SafePyObject>>
  retrieve_unpack_hook_data() const override {
    const py::gil_scoped_acquire gil;
    return std::pair(pair_->unpack, keep(packed()));
  }

 private:
  py::object packed() const {
    return record_ ? py::cast(record_)
                   : py::reinterpret_borrow<py::object>(handle_of(*snapshot_));
  }

  std::shared_ptr<const Pair> pair_;
  std::shared_ptr<Saved> record_;
  std::optional<c10::SafePyObject> snapshot_;
};

PyObject* call_pack_hook(PyObject* self, PyObject* tensor) {
  const auto& pair =
      *static_cast<std::shared_ptr<const Pair>*>(PyCapsule_GetPointer(self, nullptr));
  return PyObject_CallOneArg(handle_of(pair->pack).ptr(), tensor);
}

std::unique_ptr<torch::autograd::SavedVariableHooks> shortcut(PyObject* pack) {
  // These fields never change, so they can be read without the GIL.
  if (!PyCFunction_CheckExact(pack) || PyCFunction_GET_FUNCTION(pack) != call_pack_hook)
    return nullptr;
  void* pair = PyCapsule_GetPointer(PyCFunction_GET_SELF(pack), nullptr);
  return std::make_unique<Hooks>(*static_cast<std::shared_ptr<const Pair>*>(pair));
}

// Wraps a pack hook in one that shortcut() recognises.
py::object with_shortcut(std::shared_ptr<Ledger> ledger, py::object pack,
                         py::object unpack) {
  static PyMethodDef method{"pack", call_pack_hook, METH_O};
  using Shared = std::shared_ptr<const Pair>;
  const py::capsule self(new Shared(new Pair{std::move(ledger), keep(std::move(pack)),
                                             keep(std::move(unpack))}),
                         [](void* pair) { delete static_cast<Shared*>(pair); });
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, self.ptr()));
}

}  // namespace

void bind_guard(py::module_& module) {
  module.def("start_barrier", [](py::object locate, py::str checkpoint) {
    checkpoint_file = std::move(checkpoint);
    locate_writer = std::move(locate);
    guard::find_writer = ask_python;
    guard::listen_to_inplace_ops();
  });
  module.def("now", guard::now);
  module.def("watch", watch);
  module.def("with_shortcut", with_shortcut);
  module.def("take_shortcuts",
             [](bool on) { guard::set_shortcut(on ? shortcut : nullptr); });

  py::class_<Ledger, std::shared_ptr<Ledger>>(module, "Ledger", py::module_local())
      .def(py::init<>())
      .def("note_blind_spot", [](Ledger& ledger) { ledger.has_blind_spot = true; })
      .def("totals", [](const Ledger& ledger) {
        py::dict totals;
        for (const auto& [site, total] : ledger.totals())
          totals[py::int_(site)] = py::make_tuple(total.count, total.bytes);
        return totals;
      });

  py::class_<Saved, std::shared_ptr<Saved>>(module, "Saved", py::module_local())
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
