// The node's two borders with Python: the hot entry points, and the calls back.
#include "python.h"

#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/utils/python_strings.h>

#include <typeindex>

#include "../bindings.h"
#include "../torch_assumptions.h"
#include "node.h"
#include "patch.h"
#include "readers.h"

// Its header, torch/csrc/jit/python/pybind_utils.h, would double the time of the build.
namespace torch::jit {
TORCH_PYTHON_API py::object toPyObject(c10::IValue value);
}

namespace safe_ops {
namespace {

struct Callbacks {
  py::object spare_producer, slot_names, apply_mask, clear_filled, clear_winners,
      unpool, norm_gradients, judge, patched;
};
Callbacks& callbacks = *new Callbacks;  // Never destroyed: Python may be gone at exit.

enum class Saves { kNothing, kSomething, kItsResult };

// What nodes of this type save. Only Python can tell, so ask it once.
Saves saves_of(const python::Producer& node) {
  thread_local std::unordered_map<const std::type_info*, Saves> known;
  const torch::autograd::Node& object = *node;
  const auto found = known.find(&typeid(object));
  if (found != known.end()) return found->second;
  const py::gil_scoped_acquire gil;
  const auto wrapped =
      py::reinterpret_steal<py::object>(torch::autograd::functionToPyObject(node));
  if (!wrapped) throw py::error_already_set();
  const auto slots =
      callbacks.slot_names(py::type::of(wrapped)).cast<std::set<std::string>>();
  return known[&typeid(object)] = slots.contains("result") ? Saves::kItsResult
                                  : slots.empty()          ? Saves::kNothing
                                                           : Saves::kSomething;
}

bool read_number(PyObject* object, double& value) {
  if (PyFloat_Check(object)) {
    value = PyFloat_AS_DOUBLE(object);
    return true;
  }
  int overflow = 1;
  if (PyLong_CheckExact(object)) value = PyLong_AsLongAndOverflow(object, &overflow);
  return !overflow;
}

bool read_integer(PyObject* object, int64_t& value) {
  int overflow = 1;
  if (PyLong_CheckExact(object))
    value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return !overflow;
}

// An int, or a tuple or list of two.
bool read_pair(PyObject* object, std::array<int64_t, 2>& pair) {
  if (!PyTuple_CheckExact(object) && !PyList_CheckExact(object))
    return read_integer(object, pair[0]) && read_integer(object, pair[1]);
  return PySequence_Fast_GET_SIZE(object) == 2 &&
         read_integer(PySequence_Fast_GET_ITEM(object, 0), pair[0]) &&
         read_integer(PySequence_Fast_GET_ITEM(object, 1), pair[1]);
}

bool read_optional(PyObject* object, at::Tensor& tensor) {
  if (THPVariable_CheckExact(object)) tensor = THPVariable_Unpack(object);
  return tensor.defined() || object == Py_None;
}

template <class Op>
PyObject* without_gil(const Op& op) {
  at::Tensor out;
  {
    const py::gil_scoped_release no_gil;
    out = op();
  }
  return THPVariable_Wrap(std::move(out));
}

// These bypass pybind11's argument parsing, which would be a tenth of a small op's
// time. Each returns a tensor, or None where it declines.

// activate(formula, x, inplace, operand, *constants)
PyObject* activate(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count >= 4 && count <= 6, "activate() takes four to six arguments");
  Call call{code_of(THPUtils_unpackStringView(args[0]))};
  at::Tensor operand;
  if (!THPVariable_CheckExact(args[1]) || !PyBool_Check(args[2]) ||
      !read_optional(args[3], operand) ||
      (count > 4 && !read_number(args[4], call.a)) ||
      (count > 5 && !read_number(args[5], call.b)))
    Py_RETURN_NONE;
  return without_gil([&] {
    return try_activate(THPVariable_Unpack(args[1]), call, args[2] == Py_True, operand);
  });
  END_HANDLE_TH_ERRORS
}

// scatter(x, dim, index, hard, inplace, k)
PyObject* scatter(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 6, "scatter() takes six arguments");
  int64_t dim = 0, k = 0;
  at::Tensor index;
  if (!THPVariable_CheckExact(args[0]) || !read_integer(args[1], dim) ||
      !read_optional(args[2], index) || !PyBool_Check(args[3]) ||
      !PyBool_Check(args[4]) || !read_integer(args[5], k))
    Py_RETURN_NONE;
  return without_gil([&] {
    return try_scatter(THPVariable_Unpack(args[0]), dim, index, k, args[3] == Py_True,
                       args[4] == Py_True);
  });
  END_HANDLE_TH_ERRORS
}

// max_pool(x, kernel, stride, padding, dilation, ceil_mode, relu)
PyObject* max_pool(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 7, "max_pool() takes seven arguments");
  Window window{};
  if (!THPVariable_CheckExact(args[0]) || !read_pair(args[1], window[0]) ||
      !read_pair(args[2] == Py_None ? args[1] : args[2], window[1]) ||
      !read_pair(args[3], window[2]) || !read_pair(args[4], window[3]) ||
      !PyBool_Check(args[5]))
    Py_RETURN_NONE;
  return without_gil([&] {
    return try_max_pool(THPVariable_Unpack(args[0]), window, args[5] == Py_True,
                        args[6] == Py_True);
  });
  END_HANDLE_TH_ERRORS
}

// serves(x) and serves_norm(x): True, or None.
template <bool (*kIsServed)(const at::Tensor&)>
PyObject* serves(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  if (count == 1 && THPVariable_CheckExact(args[0]) &&
      kIsServed(THPVariable_Unpack(args[0])))
    Py_RETURN_TRUE;
  Py_RETURN_NONE;
  END_HANDLE_TH_ERRORS
}

// batch_norm(x, mean, var, weight, bias, training, momentum, eps, activation, slope,
// residual, inplace)
PyObject* batch_norm(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 12, "batch_norm() takes twelve arguments");
  NormInputs in;
  double momentum = 0, eps = 0, slope = 0;
  if (!read_optional(args[0], in.x) || !in.x.defined() ||
      !read_optional(args[1], in.mean) || !read_optional(args[2], in.var) ||
      !read_optional(args[3], in.weight) || !read_optional(args[4], in.bias) ||
      !PyBool_Check(args[5]) || !read_number(args[6], momentum) ||
      !read_number(args[7], eps) || !read_number(args[9], slope) ||
      !read_optional(args[10], in.residual))
    Py_RETURN_NONE;
  const std::string_view activation =
      args[8] == Py_None ? "none" : THPUtils_unpackStringView(args[8]);
  return without_gil([&] {
    return try_batch_norm(in, args[5] == Py_True, momentum, eps, activation, slope,
                          args[11] == Py_True);
  });
  END_HANDLE_TH_ERRORS
}

template <class... Args>
at::Tensor call_back(const py::object& function, const Args&... args) {
  at::Tensor tensor;
  with_python([&] {
    const py::object result = function(args...);
    if (!result.is_none()) tensor = result.cast<at::Tensor>();
  });
  return tensor;
}

}  // namespace

python::Producer python::spare_producer(const at::Tensor& x) {
  const auto& producer = x.is_view() ? x._base().grad_fn() : x.grad_fn();
  if (!producer) return nullptr;
  // A saved output is one more tensor on the storage, unless hooks hold it elsewhere.
  // A guard then has a weak reference.
  const int known = 1 + x.is_view();
  const bool is_shared =
      int(x.storage().use_count()) > known || is_weakly_held(x.storage());
  const Saves saves = saves_of(producer);
  if (saves == Saves::kNothing || (saves == Saves::kSomething && !is_shared))
    return nullptr;
  const Producer kept = producer;
  call_back(callbacks.spare_producer, x);
  return kept;
}

at::Tensor python::apply_mask(const at::Tensor& grad, const at::Tensor& mask,
                              const at::Tensor& order, const Call& call,
                              const std::vector<at::Tensor>& anchored_to) {
  return call_back(callbacks.apply_mask, grad, mask, order,
                   traits_of(call.formula).name, call.a, anchored_to);
}

at::Tensor python::clear_filled(const at::Tensor& grad, const at::Tensor& packed,
                                at::IntArrayRef shape) {
  return call_back(callbacks.clear_filled, grad, packed, shape.vec());
}

at::Tensor python::clear_winners(const at::Tensor& grad, const at::Tensor& index,
                                 int64_t dim) {
  return call_back(callbacks.clear_winners, grad, index, dim);
}

at::Tensor python::unpool(const at::Tensor& grad, const at::Tensor& packed,
                          const at::Tensor& order, const Window& window,
                          std::array<int64_t, 2> size, bool relu,
                          const std::vector<at::Tensor>& anchored_to) {
  return call_back(callbacks.unpool, grad, packed, order, window, size, relu,
                   anchored_to);
}

std::vector<at::Tensor> python::norm_gradients(const std::vector<at::Tensor>& tensors,
                                               const std::vector<at::Tensor>& edges,
                                               const NormCall& call) {
  std::vector<at::Tensor> results;
  with_python([&] {
    for (const py::handle result :
         callbacks.norm_gradients(*py::cast(tensors), edges, name_of(call.act),
                                  call.slope, call.source == Source::kBatch, call.eps))
      results.push_back(result.is_none() ? at::Tensor() : result.cast<at::Tensor>());
  });
  return results;
}

at::Tensor python::patched(const char* op, c10::DispatchKeySet keys,
                           std::vector<c10::IValue> arguments) {
  at::Tensor out;
  with_python([&] {
    py::list objects;
    for (c10::IValue& argument : arguments)
      objects.append(torch::jit::toPyObject(std::move(argument)));
    out = callbacks.patched(op, keys.raw_repr(), *objects).cast<at::Tensor>();
  });
  return out;
}

void python::judge(const torch::autograd::SavedVariable& kept, bool may_be_hooked,
                   const readers::Overwrite& o) {
  with_python([&] {
    py::object unpack = py::none();
    if (const auto hooked = kept.retrieve_unpack_hook_data())
      unpack = py::reinterpret_borrow<py::object>(
          hooked->first.ptr(&hooked->first.pyinterpreter()));
    callbacks.judge(unpack, may_be_hooked, o.storage, o.memory, o.version, o.made,
                    o.later, o.earlier, o.earlier_at);
  });
}

void bind_autograd(py::module_& module) {
  const auto fast = [](const char* name, decltype(activate) function) {
    return PyMethodDef{name, PyCFunction(reinterpret_cast<void*>(function)),
                       METH_FASTCALL};
  };
  static PyMethodDef methods[] = {fast("activate", activate),
                                  fast("scatter", scatter),
                                  fast("max_pool", max_pool),
                                  fast("batch_norm", batch_norm),
                                  fast("serves", serves<is_served>),
                                  fast("serves_norm", serves<is_norm_served>),
                                  {}};
  if (PyModule_AddFunctions(module.ptr(), methods)) throw py::error_already_set();
  module.def("set_write_listener", [](uintptr_t address) {
    set_write_listener(reinterpret_cast<WriteListener>(address));
  });
  module.def("set_recorder", [](uintptr_t address) {
    set_recorder(reinterpret_cast<Recorder>(address));
  });
  module.def("serve", [](const std::string& device, bool served) {
    serve(c10::Device(device), served);
  });
  module.def("serve_norms", [](const std::string& device, bool served) {
    serve_norms(c10::Device(device), served);
  });
  define_norm_operators();
  module.def("set_node_callbacks",
             [](py::object spare_producer, py::object slot_names, py::object apply_mask,
                py::object clear_filled, py::object clear_winners, py::object unpool,
                py::object norm_gradients) {
               callbacks.norm_gradients = std::move(norm_gradients);
               callbacks.slot_names = std::move(slot_names);
               callbacks.spare_producer = std::move(spare_producer);
               callbacks.apply_mask = std::move(apply_mask);
               callbacks.clear_filled = std::move(clear_filled);
               callbacks.clear_winners = std::move(clear_winners);
               callbacks.unpool = std::move(unpool);
             });
  module.def("connect_readers",
             [](py::object judge) { callbacks.judge = std::move(judge); });
  module.def("note_reader", readers::note);
  module.def("describe_stock", describe_stock);
  module.def("install_patch", [](const std::string& op, py::object patched) {
    callbacks.patched = std::move(patched);
    return patch::install(op);
  });
  module.def("patch_everywhere", patch::set_everywhere);
  module.def("patch_this_thread", patch::set_on_this_thread);
}

}  // namespace safe_ops
