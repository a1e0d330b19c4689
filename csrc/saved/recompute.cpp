// The hooks of recompute(), as Python sees them.
// safe_ops/_saved/plain/recorder.py is their twin.
#include <torch/csrc/DynamicTypes.h>

#include "../bindings.h"
#include "dropped.h"
#include "listener.h"
#include "lock.h"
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

}  // namespace

void bind_recompute(py::module_& module) {
  using Storages = std::vector<std::pair<int64_t, int64_t>>;
  py::class_<Checked>(module, "Checked", py::module_local())
      .def_property_readonly("storage", &Checked::storage)
      .def("storages",
           [](const Checked& kept) {
             return Storages(
                 kept.storage() != 0,
                 {kept.storage(), kept.storage() ? kept.tensor.storage().nbytes() : 0});
           })
      .def("allow_overwrite",
           [](Checked& kept) { kept = Checked(kept.unpack().detach().clone()); });
  py::class_<Dropped, std::shared_ptr<Dropped>>(module, "Dropped", py::module_local())
      .def("storages", &Dropped::storages)
      .def("take", torch::wrap_pybind_function_no_gil(
                       [](Dropped& held, bool is_last) { return held.take(is_last); }))
      .def("allow_overwrite", &Dropped::allow_overwrite);
  module.def("hold", Dropped::hold);
  module.def("learn_slices", [](py::handle whole, py::handle slice) {
    const c10::Storage part = torch::createStorage(slice.ptr());
    if (part.data_ptr().get_context() ==
        torch::createStorage(whole.ptr()).unsafeGetStorageImpl())
      slice_deleter = part.data_ptr().get_deleter();
  });

  // inner is a guard's hook, or None.
  module.def("drop", [](py::handle inner, py::handle object) -> py::object {
    const at::Tensor& t = THPVariable_Unpack(object.ptr());
    if (auto dropped = Dropped::attempt(t)) return py::cast(std::move(dropped));
    return inner.is_none() ? py::cast(Checked(t)) : inner(object);
  });
  module.def(
      "bring_back", torch::wrap_pybind_function([](py::handle inner,
                                                   py::handle packed) -> py::object {
        if (!py::isinstance<Dropped>(packed))
          return inner.is_none() ? py::cast(packed.cast<const Checked&>().unpack())
                                 : inner(packed);
        Dropped& dropped = packed.cast<Dropped&>();
        if (inner.is_none()) dropped.check();  // Otherwise a guard sees to its readers.
        at::Tensor t;
        {
          const py::gil_scoped_release no_gil;
          t = dropped.unpack();
        }
        return py::cast(std::move(t));
      }));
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
