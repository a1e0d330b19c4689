// The nodes' border with Python.
#include "python.h"

#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_hook.h>
#include <torch/csrc/utils/python_strings.h>
#include <torch/library.h>

#include "../bindings.h"
#include "../torch_assumptions.h"
#include "node.h"
#include "operators.h"
#include "patch.h"
#include "readers.h"

// Its header, torch/csrc/jit/python/pybind_utils.h, would double the time of the build.
namespace torch::jit {
TORCH_PYTHON_API py::object toPyObject(c10::IValue value);
}

namespace safe_ops {
namespace {

// Never destroyed: Python may be gone at exit.
py::object &judge_overwrite = *new py::object, &run_patched = *new py::object,
           &run_after_norm = *new py::object;

py::object object_of(const c10::SafePyObject& held) {
  return py::reinterpret_borrow<py::object>(held.ptr(&held.pyinterpreter()));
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

// serves(x), serves_norm(x) and may_be_saved(x): True, or None.
template <bool (*kIsServed)(const at::Tensor&)>
PyObject* serves(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  if (count == 1 && THPVariable_CheckExact(args[0]) &&
      kIsServed(THPVariable_Unpack(args[0])))
    Py_RETURN_TRUE;
  Py_RETURN_NONE;
  END_HANDLE_TH_ERRORS
}

// Its one caller is fused_norm() in safe_ops/_ops/norm.py.
PyObject* run_norm(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 19, "fused_norm() takes 19 arguments");
  NormInputs in;
  NormOptions options{};
  int64_t kind = 0;
  for (at::Tensor* t :
       {&in.x, &in.weight, &in.bias, &in.residual, &in.mean, &in.var, &in.addend})
    if (!read_optional(*args++, *t)) Py_RETURN_NONE;
  for (int64_t* integer : {&kind, &options.groups})
    if (!read_integer(*args++, *integer) || *integer < 0) Py_RETURN_NONE;
  options.kind = NormKind(kind);
  options.act.formula = code_of(THPUtils_unpackStringView(*args++));
  for (double* number :
       {&options.act.a, &options.act.b, &options.momentum, &options.eps})
    if (!read_number(*args++, *number)) Py_RETURN_NONE;
  for (bool* flag : {&options.inplace, &options.training, &options.is_marked,
                     &options.saves_exactly, &options.keeps_layout}) {
    if (!PyBool_Check(*args)) Py_RETURN_NONE;
    *flag = *args++ == Py_True;
  }
  if (!in.x.defined() || (options.kind >= NormKind::kGroup) != (options.groups > 0))
    Py_RETURN_NONE;
  return without_gil([&] { return try_norm(std::move(in), options); });
  END_HANDLE_TH_ERRORS
}

py::list objects_of(std::vector<c10::IValue> arguments) {
  py::list objects;
  for (c10::IValue& argument : arguments)
    objects.append(torch::jit::toPyObject(std::move(argument)));
  return objects;
}

// The twin of python_code_under() in _autograd/graph.py, for any size of graph.
std::pair<py::list, py::list> python_code_under(const std::vector<at::Tensor>& roots) {
  using namespace torch::autograd;
  py::list functions, tables;
  const auto add = [&]<class Python>(std::type_identity<Python>, const auto& hook) {
    if (hook && is_python_hook(*hook))
      tables.append(py::handle(static_cast<Python&>(*hook).dict));
  };
  std::vector<decltype(Edge::function)> waiting;
  for (const at::Tensor& root : roots)
    waiting.push_back(impl::gradient_edge(root).function);
  for (std::unordered_set<Node*> seen; !waiting.empty();) {
    const auto node = std::move(waiting.back());
    waiting.pop_back();
    if (!node || !seen.insert(node.get()).second) continue;
    for (const Edge& edge : node->next_edges()) waiting.push_back(edge.function);
    const auto* slices = dynamic_cast<CopySlices*>(node.get());
    if (const auto& inner = slices ? slices->fn : node;
        inner && is_python_function(*inner.get()))
      functions.append(py::reinterpret_steal<py::object>(functionToPyObject(inner)));
    for (auto& hook : node->pre_hooks())
      add(std::type_identity<PyFunctionPreHook>{}, hook);
    for (auto& hook : node->post_hooks())
      add(std::type_identity<PyFunctionPostHook>{}, hook);
    for (auto& hook : node->tensor_pre_hooks())
      add(std::type_identity<PyFunctionTensorPreHook>{}, hook);
    add(std::type_identity<PyFunctionTensorPostAccGradHooks>{},
        node->tensor_post_acc_grad_hooks());
  }
  return {functions, tables};
}

// An autograd kernel that asks one in Python, if the first argument is large. That
// gives None to decline.
struct ForLarge final : c10::OperatorKernel {
  py::handle kernel;
  size_t fewest_on_cpu, fewest_on_gpu;

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const auto& arguments = op.schema().arguments();
    const auto given = torch::jit::last(*stack, arguments.size());
    const at::Tensor& x = given[0].toTensor();
    std::optional<at::Tensor> out;
    if (c10::GradMode::is_enabled() && x.defined() && is_ordinary(x) &&
        x.nbytes() >= (x.is_cpu() ? fewest_on_cpu : fewest_on_gpu)) {
      with_python([&] {
        py::list args;
        py::dict kwargs;
        for (size_t i = 0; i < given.size(); ++i) {
          py::object object = torch::jit::toPyObject(given[i]);
          arguments[i].kwarg_only() ? void(kwargs[arguments[i].name().c_str()] = object)
                                    : args.append(object);
        }
        out = kernel(*args, **kwargs).cast<std::optional<at::Tensor>>();
      });
    }
    if (!out) return op.redispatchBoxed(keys_of_stock(keys), stack);
    torch::jit::drop(*stack, arguments.size());
    stack->emplace_back(std::move(*out));
  }
};

void override_for_large(const std::string& op, const py::object& kernel, size_t on_cpu,
                        size_t on_gpu) {
  // Never destroyed, since the dispatcher or Python may be gone first at exit.
  auto* library = new torch::Library(torch::Library::IMPL, "aten", std::nullopt,
                                     __FILE__, __LINE__);
  for (const auto key :
       {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA}) {
    auto made = std::make_unique<ForLarge>();
    made->kernel = kernel.inc_ref(), made->fewest_on_cpu = on_cpu,
    made->fewest_on_gpu = on_gpu;
    library->impl(op.c_str(),
                  torch::dispatch(
                      key, torch::CppFunction::makeFromBoxedFunctor(std::move(made))));
  }
}

}  // namespace

at::Tensor python::patched(const char* op, c10::DispatchKeySet keys,
                           std::vector<c10::IValue> arguments) {
  at::Tensor out;
  with_python([&] {
    out = run_patched(op, keys.raw_repr(), *objects_of(std::move(arguments)))
              .cast<at::Tensor>();
  });
  return out;
}

at::Tensor python::after_norm(const char* op, std::vector<c10::IValue> arguments) {
  std::optional<at::Tensor> out;
  with_python([&] {
    if (run_after_norm)
      out = run_after_norm(op, *objects_of(std::move(arguments))).cast<decltype(out)>();
  });
  return out.value_or(at::Tensor());
}

void python::judge(const torch::autograd::SavedVariable& kept,
                   const readers::Overwrite& o) {
  with_python([&] {
    const auto hooked = kept.retrieve_unpack_hook_data();
    const py::object unpack = hooked ? object_of(hooked->first) : py::none();
    judge_overwrite(unpack, o.storage, o.memory, o.watched_version, o.made,
                    o.has_later_block, o.earlier_block);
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
                                  fast("fused_norm", run_norm),
                                  fast("serves", serves<is_served>),
                                  fast("serves_norm", serves<is_norm_served>),
                                  fast("may_be_saved", serves<may_be_saved>),
                                  {}};
  if (PyModule_AddFunctions(module.ptr(), methods)) throw py::error_already_set();
  module.def("native_dropout", torch::wrap_pybind_function_no_gil(try_native_dropout));
  module.def("serve", [](const std::string& device, bool served) {
    serve(c10::Device(device), served);
  });
  module.def("serve_norms", [](const std::string& device, bool served) {
    serve_norms(c10::Device(device), served);
  });
  define_operators();
  define_norm_operators();
  module.def("connect_fusion", [](py::object run) { run_after_norm = std::move(run); });
  module.def("connect_readers",
             [](py::object judge) { judge_overwrite = std::move(judge); });
  module.def("note_block", readers::note_block);
  module.def("begin_backward", readers::begin_backward);
  module.def("end_backward", readers::end_backward);
  module.def("python_code_under", python_code_under);
  module.def("describe_producer", describe_producer);
  module.def("keep_while_watched", [](int64_t storage, py::object object) {
    readers::keep_while_watched(
        storage, std::make_shared<c10::SafePyObject>(object.release().ptr(),
                                                     getPyInterpreter()));
  });
  // Python is shown these from torch 2.10.
  module.def("hooks_of_slot", [](const torch::autograd::SavedVariable& slot) {
    const auto hooked = slot.retrieve_unpack_hook_data();
    using Pair = std::pair<py::object, py::object>;
    return hooked ? Pair(object_of(hooked->first), object_of(hooked->second))
                  : Pair(py::none(), py::none());
  });
  module.def("describe_stock", describe_stock);
  module.def("connect_patch", [](py::object run) { run_patched = std::move(run); });
  module.def("override_for_large", override_for_large);
  module.def("install_patch", patch::install);
  module.def("patch_everywhere", patch::set_everywhere);
  module.def("patch_this_thread", patch::set_on_this_thread);
}

}  // namespace safe_ops
