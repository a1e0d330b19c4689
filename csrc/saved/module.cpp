// The records as Python sees them, and the hooks that save protect() a Python call.
#include <torch/csrc/autograd/python_cpp_function.h>

#include "../bindings.h"
#include "draws.h"
#include "escapes.h"
#include "installed.h"
#include "listener.h"
#include "lock.h"
#include "stale_reads.h"
#include "watch.h"

namespace safe_ops::saved {
namespace {

// Never destroyed, since Python may be gone first.
py::object& locate_writer = *new py::object;
py::object& judge_rerun = *new py::object;

using Held = std::shared_ptr<Record>;

bool is_parameter_object(const at::Tensor& t) {
  const at::TensorBase& base = t.is_view() ? t._base() : t;
  const auto object = py::reinterpret_steal<py::object>(THPVariable_Wrap(base));
  return PyObject_TypeCheck(object.ptr(),
                            reinterpret_cast<PyTypeObject*>(ParameterClass));
}

Held hold(const at::Tensor& t, const std::shared_ptr<CopyLog>& copies,
          Purpose purpose) {
  if (purpose == Purpose::kTrackWrites ? t.is_inference() : !Record::can_watch(t))
    return nullptr;
  auto record = std::make_shared<Record>(t, copies, purpose);
  // A frozen parameter requires no gradient, and shows only by its class.
  if (record->is_leaf && !record->is_parameter && t.is_floating_point())
    record->is_parameter = is_parameter_object(t);
  record->start_watching();
  if (purpose ==
      Purpose::kTrackWrites) {  // A write to it may go unheard, and yet be cured.
    const Lock lock;
    stale_reads::start_checking();
  }
  return record;
}

// A pair of hooks that does the usual case itself, and leaves the rest to Python's
// pair. Both get a tuple of the copies and that pair as self. A record is packed in a
// capsule, which is several times cheaper than an instance of a bound class.

PyObject* pack(PyObject* self, PyObject* tensor) {
  HANDLE_TH_ERRORS
  const auto& copies = *static_cast<std::shared_ptr<CopyLog>*>(
      PyCapsule_GetPointer(PyTuple_GET_ITEM(self, 0), nullptr));
  Held record = hold(THPVariable_Unpack(tensor), copies, Purpose::kKeep);
  if (!record) return PyObject_CallOneArg(PyTuple_GET_ITEM(self, 1), tensor);
  return PyCapsule_New(new Held(std::move(record)), nullptr, [](PyObject* capsule) {
    delete static_cast<Held*>(PyCapsule_GetPointer(capsule, nullptr));
  });
  END_HANDLE_TH_ERRORS
}

PyObject* unpack(PyObject* self, PyObject* packed) {
  HANDLE_TH_ERRORS
  const auto slow = [&](PyObject* argument) {
    return PyObject_CallOneArg(PyTuple_GET_ITEM(self, 2), argument);
  };
  if (!PyCapsule_CheckExact(packed)) return slow(packed);
  const Held& record = *static_cast<Held*>(PyCapsule_GetPointer(packed, nullptr));
  if (at::Tensor t = record->untouched(); t.defined())
    return THPVariable_Wrap(std::move(t));
  return slow(py::cast(record).ptr());
  END_HANDLE_TH_ERRORS
}

py::tuple fast_hooks(std::shared_ptr<CopyLog> copies, py::object slow_pack,
                     py::object slow_unpack) {
  static PyMethodDef methods[] = {{"pack", pack, METH_O}, {"unpack", unpack, METH_O}};
  const py::capsule held(new auto(std::move(copies)), [](void* pointer) {
    delete static_cast<std::shared_ptr<CopyLog>*>(pointer);
  });
  const py::tuple self = py::make_tuple(held, slow_pack, slow_unpack);
  const auto bound = [&](PyMethodDef* method) {
    return py::reinterpret_steal<py::object>(PyCFunction_New(method, self.ptr()));
  };
  return py::make_tuple(bound(methods), bound(methods + 1));
}

void install(std::string_view hook) {
  if (hook == "write_listener") return listener::install();
  if (hook == "rebinding") return listener::hear_rebinding();
  const std::map<std::string_view, std::atomic<bool>*> flags{
      {"storage_callback", &installed::storage_callback},
      {"allocator", &installed::allocator},
      {"op_observer", &installed::op_observer},
      {"backward_observer", &installed::backward_observer}};
  *flags.at(hook) = true;
}

py::tuple as_tuple(const at::DimVector& numbers) {
  return py::tuple(py::cast(at::IntArrayRef(numbers).vec()));
}

template <class T, class... Options>
auto bind(py::module_& module, const char* name) {
  return py::class_<T, Options...>(module, name, py::module_local());
}

}  // namespace

Writer find_writer() {
  // A worker of OpenMP or gloo has no Python stack, and must not wait for the GIL.
  if (!Py_IsInitialized() || !PyGILState_GetThisThreadState()) return {};
  const py::gil_scoped_acquire gil;
  const py::error_scope keep_pending_error;
  const auto ask = [] {
    const py::object found = locate_writer();
    return Writer{found.attr("site").cast<int64_t>(),
                  found.attr("bumps_first").cast<bool>(),
                  found.attr("is_capturing").cast<bool>()};
  };
  try {
    return ask();
  } catch (py::error_already_set& error) {
    // A signal's handler has raised, as on Ctrl-C. The write cannot be stopped, so it
    // must still be prepared for, and the interpreter raises once the op has returned.
    Writer writer;
    try {
      writer = ask();
    } catch (py::error_already_set&) {
    }
    if (error.matches(PyExc_RecursionError)) return writer;
    Py_AddPendingCall(
        [](void* pending) {
          std::unique_ptr<py::error_already_set>(
              static_cast<py::error_already_set*>(pending))
              ->restore();
          return -1;
        },
        new auto(std::move(error)));
    return writer;
  }
}

void stale_reads::judge(const Rerun& rerun) {
  with_python([&] {
    const auto ctx = py::reinterpret_steal<py::object>(
        torch::autograd::functionToPyObject(rerun.function->getptr()));
    judge_rerun(ctx, rerun.backward, rerun.moment, rerun.next_node, rerun.stale,
                rerun.redrawn);
  });
}

void bind_recompute(py::module_& module);
void bind_splits(py::module_& module);

}  // namespace safe_ops::saved

PYBIND11_MODULE(safe_ops_saved, module) {
  using namespace safe_ops::saved;
  module.def("connect", [](py::object locate) { locate_writer = std::move(locate); });
  module.def("set_judge", [](py::object judge) { judge_rerun = std::move(judge); });
  module.def("install", install);
  module.def("run_node", torch::wrap_pybind_function(stale_reads::run_node));
  module.def("new_copy_log", [](bool is_careful) {
    listener::catch_up();
    ++draws::guards;
    return std::shared_ptr<CopyLog>(new CopyLog{{}, is_careful},
                                    [](CopyLog* log) { --draws::guards, delete log; });
  });
  module.def("intercept", [](py::handle method, bool bumps) {
    escapes::intercept(method.ptr(), bumps);
  });
  module.def("before_fork", Lock::take);
  module.def("after_fork_in_parent", Lock::give_back);
  module.def("after_fork_in_child", Lock::renew);

  bind_recompute(module);
  bind_splits(module);
  module.def("now", now);
  module.def("has_records", stale_reads::has_records);
  module.def("count_draws", [] { return draws::count; });
  module.def("count_overwrites", [] { return Watch::overwrites.load(); });
  module.def("watch", [](const at::Tensor& t, const std::shared_ptr<CopyLog>& copies,
                         bool keeps) {
    return hold(t, copies, keeps ? Purpose::kKeep : Purpose::kObserve);
  });
  module.def("track_writes",
             [](const at::Tensor& t, const std::shared_ptr<CopyLog>& copies) {
               return hold(t, copies, Purpose::kTrackWrites);
             });
  module.def("announce_and_bump", [](const at::Tensor& t) {
    listener::around_write(t, [&] {
      if (!t.is_inference()) t.unsafeGetTensorImpl()->bump_version();
    });
  });
  // What a guard reads in order to compare must not pass for a recomputation's read.
  module.def("unobserved", [](const py::function& function, const py::args& arguments) {
    const at::DisableRecordFunctionGuard unobserved;
    return function(*arguments);
  });
  module.def("fast_hooks", fast_hooks);
  module.def("begin_unpacking", stale_reads::begin_unpacking);
  module.def("end_unpacking", stale_reads::end_unpacking);

  bind<CopyLog, std::shared_ptr<CopyLog>>(module, "CopyLog")
      .def("totals", [](const CopyLog& copies) {
        std::map<int64_t, std::pair<int64_t, int64_t>> totals;
        const Lock lock;
        for (const auto& [site, total] : copies.by_site)
          totals[site] = {total.count, total.bytes};
        return totals;
      });
  bind<Culprit>(module, "Culprit")
      .def_readonly("site", &Culprit::site)
      .def_readonly("tick", &Culprit::tick)
      .def_readonly("is_declared", &Culprit::is_declared);
  bind<stale_reads::StaleRead>(module, "StaleRead")
      .def_readonly("site", &stale_reads::StaleRead::site)
      .def_readonly("is_parameter", &stale_reads::StaleRead::is_parameter)
      .def_readonly("is_certain", &stale_reads::StaleRead::is_certain)
      .def_readonly("shape", &stale_reads::StaleRead::shape);
  bind<Record, Held>(module, "Record")
      .def("live", &Record::live)
      .def("for_backward",
           [](const Record& r) {
             const Lock lock;
             return stale_reads::clone_if_written(r.live());
           })
      .def("copy", &Record::copy)
      .def("was_rebound", [](const Record&) { return false; })
      .def("has_died", [](const Record&) { return false; })
      .def("count_copy", [](const Record&, py::handle) {})
      .def_property_readonly("saved_site", [](const Record&) { return -1; })
      .def("keep_alive", &Record::keep_alive)
      .def("culprit", &Record::culprit)
      .def("version_moved", &Record::version_moved)
      .def("last_write", &Record::last_write)
      .def("loss",
           [](Record& record) {
             const Loss loss = record.loss();
             return loss == Loss::kUnexplained ? "unexplained"
                    : loss == Loss::kCaptured  ? "captured"
                    : loss == Loss::kNoCopy    ? "no_copy"
                                               : nullptr;
           })
      .def_property_readonly("shape",
                             [](const Record& r) { return as_tuple(r.region.sizes); })
      .def_property_readonly("strides",
                             [](const Record& r) { return as_tuple(r.region.strides); })
      .def_property_readonly("storage", &Record::storage_id)
      .def_readonly("saved_at", &Record::saved_at)
      .def_readonly("requires_grad", &Record::requires_grad)
      .def_readonly("is_parameter", &Record::is_parameter)
      .def_readonly("is_unread", &Record::is_unread)
      .def_readonly("producer", &Record::producer);
}
