// A saved tensor asks the default engine for its hooks. Python's engine answers with
// Python calls, which alone cost a small model a tenth of its step. So while a guard is
// active, an engine that forwards everything else stands in as the default. Backward
// called from Python does not go through the default engine.
#include "engine.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/headeronly/version.h>

namespace safe_ops::guard {

// A later release may add a virtual function that must be forwarded. Until someone has
// checked, it calls the same hooks through Python.
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR <= 14

namespace {

using namespace torch::autograd;

Engine& real_engine() {
  static Engine& engine = Engine::get_default_engine();
  return engine;
}

std::atomic<Shortcut> shortcut{nullptr};

struct Forwarder final : Engine {
  std::unique_ptr<SavedVariableHooks> get_default_saved_variable_hooks() override {
    const auto& state = at::SavedTensorDefaultHooks::get_tls_state();
    const Shortcut offer = shortcut;
    if (offer && !state.stack.empty() && !state.is_tracing) {
      const c10::SafePyObject& pack = state.stack.top().first;
      if (auto hooks = offer(pack.ptr(&pack.pyinterpreter()))) return hooks;
    }
    return real_engine().get_default_saved_variable_hooks();
  }

  variable_list execute(const edge_list& roots, const variable_list& inputs,
                        bool keep_graph, bool create_graph, bool accumulate_grad,
                        const edge_list& outputs) override {
    return real_engine().execute(roots, inputs, keep_graph, create_graph,
                                 accumulate_grad, outputs);
  }

  c10::intrusive_ptr<at::ivalue::Future> execute_with_graph_task(
      const std::shared_ptr<GraphTask>& task, c10::intrusive_ptr<Node> root,
      InputBuffer&& inputs) override {
    return real_engine().execute_with_graph_task(task, std::move(root),
                                                 std::move(inputs));
  }

  std::unique_ptr<AnomalyMetadata> make_anomaly_metadata() override {
    return real_engine().make_anomaly_metadata();
  }

  void thread_on_exception(const std::shared_ptr<GraphTask>& task,
                           const c10::intrusive_ptr<Node>& node,
                           std::exception& error) override {
    real_engine().thread_on_exception(task, node, error);
  }

#if TORCH_VERSION_MINOR == 14
  std::vector<std::unique_ptr<NodeCreationHook>> get_node_creation_hooks() override {
    return real_engine().get_node_creation_hooks();
  }
#endif
};

Engine& forwarder() {
  static Engine& engine = *new Forwarder;
  return engine;
}

}  // namespace

void set_shortcut(Shortcut chosen) {
  real_engine();  // Remember it before it is replaced.
  shortcut = chosen;
  set_default_engine_stub(chosen ? forwarder : real_engine);
}

#else

void set_shortcut(Shortcut) {}

#endif

}  // namespace safe_ops::guard
