// Lets compiled autograd run the nodes of an eager forward. It calls each as an opaque
// function, as it does any C++ Function.
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "backward.h"

namespace safe_ops {

namespace compiled = torch::dynamo::autograd;

void Backward::compiled_args(compiled::CompiledNodeArgs& args) const {
  watch.check(kept_[0]);
  for (const auto& variable : kept_) args.collect(variable, false);
  args.collect(name());
  for (const int64_t setting : settings()) args.collect(setting);
}

autograd::variable_list Backward::apply_with_saved(
    const autograd::variable_list& grads, compiled::SwapSavedVariables& saved) {
  std::vector<c10::IValue> tensors;
  std::vector<bool> are_defined;
  for (auto& variable : kept_) {
    saved.before(variable);
    at::Tensor t = variable.unpack();
    are_defined.push_back(t.defined());
    if (t.defined()) tensors.emplace_back(std::move(t));
  }
  Wanted wanted;
  for (size_t i = 0; i < num_outputs(); ++i) wanted[i] = should_compute_output(i);

  // The function outlives this graph, so it gets a node of its own.
  const auto run = [node = blank(), are_defined, wanted, outputs = num_outputs()](
                       const autograd::variable_list& grads,
                       const std::vector<c10::IValue>& given) {
    autograd::variable_list results(outputs);
    if (!grads[0].defined()) return results;
    Tensors kept;
    auto next = given.begin();
    for (const bool is_defined : are_defined)
      kept.push_back(is_defined ? next++->toTensor() : at::Tensor());
    // The compiled graph may need it again, and a second reference keeps it whole.
    const at::Tensor grad = grads[0];
    static_cast<const Backward&>(*node).gradients(grad, kept, wanted, results);
    return results;
  };
  const auto& compiler = compiled::getPyCompilerInterface();
  const std::string function = compiler->bind_function(
      saved.get_py_compiler(), name(), run,
      std::vector<at::TypePtr>(tensors.size(), at::TensorType::get()), true, false);
  const auto metadata =
      compiled::IValuePacker<std::vector<std::optional<autograd::InputMetadata>>>::pack(
          compiled::get_input_metadata(next_edges()));
  auto results = compiler->call_function(saved.get_py_compiler(), "apply_functional",
                                         function, grads, tensors, metadata);
  for (auto& variable : kept_) saved.after(variable);
  return results;
}

}  // namespace safe_ops
