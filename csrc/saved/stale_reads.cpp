#include "stale_reads.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "../torch_assumptions.h"
#include "installed.h"
#include "lock.h"
#include "memory.h"
#include "schemas.h"
#include "writer.h"

namespace safe_ops::saved::stale_reads {
namespace {

namespace autograd = torch::autograd;

struct Note {
  int64_t site = -1;
  Region region;
  bool is_certain = true, is_differentiable = false;
  int64_t tick = now();
  // A Function that saves nothing can be dated only by its thread's sequence numbers.
  uint64_t thread = at::RecordFunction::currentThreadId();
  int64_t next_node = int64_t(at::sequence_number::peek()) - in_function_forward();
};
// Beyond this the oldest notes of a storage are merged.
constexpr size_t kMostNotes = 16;

std::atomic<int64_t> records{0};
std::atomic<at::CallbackHandle> backward_observer{0};
auto& writes = *new WeakMap<c10::StorageImpl, std::vector<Note>>;
auto& reshapes = *new WeakMap<c10::TensorImpl, Note>;
// A reference to a weight, even a weak one, would make swap_tensors() fail. So a tensor
// that has been rebound is known by its address, together with its version counter.
auto& rebindings = *new std::unordered_map<const c10::TensorImpl*,
                                           std::pair<c10::VariableVersion, Note>>;

const Note* reshape_of(const at::Tensor& t) {
  c10::TensorImpl* impl = t.unsafeGetTensorImpl();
  const auto found = rebindings.find(impl);
  const bool is_rebound =
      found != rebindings.end() &&
      identity_of(found->second.first) == identity_of(impl->version_counter());
  const Note* reshaped = reshapes.find(impl);
  return is_rebound && (!reshaped || reshaped->tick < found->second.second.tick)
             ? &found->second.second
             : reshaped;
}

// A node's backward, or foreign unpack hooks.
struct Frame {
  const at::RecordFunction* call = nullptr;
  bool records_graph = false;
  autograd::Node* node = nullptr;
  std::shared_ptr<Rerun> rerun;  // Null where reads are not checked.
  at::CallbackHandle observer = 0;
  bool is_in_op = false;  // What a trusted op calls in its turn does not count.
  bool is_reported = false;
  std::vector<c10::StorageImpl*> gradients;

  bool precedes(const Note& note) const {
    if (rerun->moment) return note.tick > rerun->moment;
    return !is_dated(note) || note.next_node > rerun->next_node;
  }
  bool is_dated(const Note& note) const {
    return rerun->moment || note.thread == node->thread_id();
  }
};
thread_local std::vector<Frame> frames;
thread_local autograd::Node* probed_node = nullptr;

bool is_checking() { return !frames.empty() && frames.back().rerun; }

// An observer cannot raise, so the engine is left to, as soon as the node returns.
struct Verdict final : autograd::FunctionPostHook {
  std::shared_ptr<Rerun> held;

  autograd::variable_list operator()(const autograd::variable_list& outputs,
                                     const autograd::variable_list&) override {
    if (const auto pending = std::exchange(held, nullptr)) judge(*pending);
    return outputs;
  }
};

void judge_after(autograd::Node* node, const std::shared_ptr<Rerun>& rerun) {
  if (!node) return;
  for (const auto& hook : node->post_hooks()) {  // A retained graph reuses its own.
    if (auto* verdict = dynamic_cast<Verdict*>(hook.get()))
      return void(verdict->held = rerun);
  }
  auto verdict = std::make_unique<Verdict>();
  verdict->held = rerun;
  node->add_post_hook(std::move(verdict));
}

void report(Frame& frame) {
  if (!std::exchange(frame.is_reported, true)) judge_after(frame.node, frame.rerun);
}

bool is_parameter(const at::Tensor& t) {
  const at::TensorBase& base = t.is_view() ? t._base() : t;
  return base.requires_grad() && base.is_leaf();
}

bool in_backward() { return autograd::get_current_graph_task_id() >= 0; }

// The first note since the forward that may touch t, or a certain one if there is any.
const Note* write_to(const at::Tensor& t, const Frame& frame) {
  const auto* notes = storage_of(t) ? writes.find(storage_of(t)) : nullptr;
  if (!notes) return nullptr;
  const Region region = Region::of(t);
  const Note* found = nullptr;
  for (const Note& note : *notes) {
    const bool is_better = !found || (note.is_certain && !found->is_certain);
    if (is_better && frame.precedes(note) && note.region.may_overlap(region))
      found = &note;
  }
  return found;
}

void note_read(Frame& frame, const at::Tensor& t, bool is_view) {
  Rerun& rerun = *frame.rerun;
  if (c10::GradMode::is_enabled() && !frame.records_graph) report(frame);
  const bool is_certain = rerun.stale && rerun.stale->is_certain;
  if (is_certain && frame.is_reported) return;
  const Lock lock;
  const Note* note = reshape_of(t);
  if (!note || !frame.precedes(*note)) note = is_view ? nullptr : write_to(t, frame);
  if (!note || std::ranges::count(frame.gradients, storage_of(t))) return;
  if (is_certain && !note->is_differentiable) return;
  rerun.stale = {note->site, is_parameter(t), note->is_certain && frame.is_dated(*note),
                 t.sizes().vec()};
  // A backward may mean to read a buffer as it is now, such as a loss scale. That is a
  // fault only if it turns out to be recomputing.
  if (note->is_differentiable) report(frame);
}

// Null for what is no op, such as a Function, which may hand its inputs to any kernel.
const Roles* roles_for(const at::RecordFunction& call, std::optional<Roles>& scratch) {
  // By the address of the name in a schema that is never unregistered.
  thread_local std::unordered_map<const char*, Roles> known;
  if (const auto found = known.find(call.name()); found != known.end())
    return &found->second;
  const auto schema = call.operator_schema();
  if (!schema) return nullptr;
  scratch = roles_of(*schema);
  return scratch->trust == Trust::kNone ? &*scratch : &(known[call.name()] = *scratch);
}

std::unique_ptr<at::ObserverContext> on_op(const at::RecordFunction& call) {
  if (!is_checking() || frames.back().is_in_op) return nullptr;
  Frame& frame = frames.back();
  std::optional<Roles> scratch;
  const Roles* roles = roles_for(call, scratch);
  auto inputs = call.inputs();
  std::vector<const void*> written;
  if (roles &&
      inputs.size() >= roles->arguments) {  // A boxed call shows its whole stack.
    inputs = inputs.slice(inputs.size() - roles->arguments);
    roles->each_target(inputs, [&](const at::Tensor& t, Effect) {
      written.push_back(t.unsafeGetTensorImpl());
    });
  }
  for (const c10::IValue& input : inputs) {
    each_tensor(input, [&](const at::Tensor& t) {
      if (!std::ranges::count(written, t.unsafeGetTensorImpl()))
        note_read(frame, t, roles && roles->is_view);
    });
  }
  if (!roles || roles->trust == Trust::kNone || roles->is_view) return nullptr;
  frame.is_in_op = true;
  struct Counted : at::ObserverContext {};
  return std::make_unique<Counted>();
}

void after_op(const at::RecordFunction&, at::ObserverContext* counted) {
  if (counted && is_checking()) frames.back().is_in_op = false;
}

void check_reads(Frame& frame, Rerun rerun) {
  frame.rerun = std::make_shared<Rerun>(std::move(rerun));
  if (!installed::op_observer) return;
  frame.observer =
      at::addThreadLocalCallback(at::RecordFunctionCallback(on_op, after_op)
                                     .needsInputs(true)
                                     .scopes({at::RecordScope::FUNCTION}));
}

void pop_frame() {
  if (frames.back().observer) at::removeCallback(frames.back().observer);
  frames.pop_back();
}

// A Function that has saved nothing may run after the last record has gone.
void keep_until_backward_ends() {
  thread_local int kept_for = -1;
  const int backward = autograd::get_current_graph_task_id();
  if (backward < 0 || std::exchange(kept_for, backward) == backward) return;
  const auto count = [](int change) {
    const Lock lock;
    count_record(change);
  };
  count(+1);
  const std::shared_ptr<void> held(nullptr, [count](void*) { count(-1); });
  autograd::Engine::get_default_engine().queue_callback([held] {});
}

std::unique_ptr<at::ObserverContext> on_backward(const at::RecordFunction& call) {
  autograd::Node* node = probed_node ? probed_node : autograd::get_current_node().get();
  keep_until_backward_ends();
  if (is_checking()) report(frames.back());  // A backward within a backward.
  for (const Frame& outer : frames) {  // It must stop before it reaches any parameter.
    if (outer.node && outer.rerun &&
        (outer.rerun->redrawn ||
         (outer.rerun->stale && outer.rerun->stale->is_certain)))
      judge_after(node, outer.rerun);
  }
  Frame& frame = frames.emplace_back(Frame{&call, c10::GradMode::is_enabled(), node});
  if (!node || !is_python_function(*node)) return nullptr;
  check_reads(frame, {0, call.seqNr(), autograd::get_current_graph_task_id(), node});
  for (const c10::IValue& input : call.inputs())
    if (input.isTensor()) frame.gradients.push_back(storage_of(input.toTensor()));
  return nullptr;
}

void after_backward(const at::RecordFunction& call, at::ObserverContext*) {
  // An interrupt can have left an unpacking frame above it.
  while (std::ranges::count(frames, &call, &Frame::call)) pop_frame();
}

}  // namespace

// Unlike no_grad, a Function switches forward-mode gradients off as well.
bool in_function_forward() {
  const auto& state = c10::AutogradState::get_tls_state();
  return !state.get_fw_grad_mode() && !state.get_inference_mode();
}

bool is_replayed(int64_t drawn) {
  return !is_checking() || drawn >= frames.back().rerun->next_node;
}

void note_other_noise() {
  auto& redrawn = frames.back().rerun->redrawn;
  if (!redrawn) redrawn = find_writer().site;
}

bool has_records() { return records; }

bool is_of_interest() { return records && !in_backward(); }

void start_checking() {
  if (backward_observer || !records || !installed::backward_observer) return;
  backward_observer =
      at::addGlobalCallback(at::RecordFunctionCallback(on_backward, after_backward)
                                .needsInputs(true)
                                .scopes({at::RecordScope::BACKWARD_FUNCTION}));
}

void count_record(int change) {
  if (records += change) return;
  if (backward_observer) at::removeCallback(backward_observer.exchange(0));
  writes.clear();
  reshapes.clear();
  if (!rebindings.empty()) rebindings = {};
}

void note_unpack(int64_t saved_at) {
  if (is_checking() && frames.back().node && !frames.back().rerun->moment)
    frames.back().rerun->moment = saved_at;
}

void note_write(const at::Tensor& t, const Region& region, bool refills, int64_t site) {
  if (!records || !region.bytes) return;
  // Backward writes to its gradients and to what it recomputes, as it should. A buffer
  // that it refills or counts on is its own doing from then on.
  if (in_backward() && (is_checking() || !is_parameter(t))) {
    auto* notes = writes.find(storage_of(t));
    const auto is_redone = [&](const Note& note) {
      return !note.is_differentiable && region.covers(note.region);
    };
    if (notes && std::erase_if(*notes, is_redone) && notes->empty())
      writes.erase(storage_of(t));
    return;
  }
  const Note note{site, region, !refills || t.requires_grad(), t.requires_grad()};
  if (note.is_certain) start_checking();
  auto& notes = writes[storage_of(t)];
  if (notes.size() == kMostNotes) {
    if (!(notes[1].region == notes[0].region))
      notes[1].region = Region(notes[1].region.span.with(notes[0].region.span));
    notes[1].is_certain |= notes[0].is_certain;
    notes[1].is_differentiable |= notes[0].is_differentiable;
    notes.erase(notes.begin());
  }
  notes.push_back(note);
}

void note_reshape(const at::Tensor& t, int64_t site) {
  if (!records) return;
  // Sharded training takes a weight away after the forward, and backward gives it back.
  if (in_backward()) {
    rebindings.erase(t.unsafeGetTensorImpl());
    return reshapes.erase(t.unsafeGetTensorImpl());
  }
  reshapes[t.unsafeGetTensorImpl()] = {site, {}, true, t.requires_grad()};
  start_checking();
}

void note_rebinding(const at::Tensor& t, int64_t site) {
  if (!records || in_backward() || t.is_view() || t.is_inference())
    return note_reshape(t, site);
  static size_t sweep_at = 64;
  if (rebindings.size() >= sweep_at) {
    std::erase_if(rebindings, [](auto& entry) { return entry.second.first.unique(); });
    sweep_at = 2 * rebindings.size() + 64;
  }
  rebindings[t.unsafeGetTensorImpl()] = {t.unsafeGetTensorImpl()->version_counter(),
                                         {site, {}, true, t.requires_grad()}};
  start_checking();
}

at::Tensor clone_if_written(at::Tensor t) {
  if (!t.defined() || !is_checking() || !write_to(t, frames.back())) return t;
  const Unobserved unobserved;
  const Region region = Region::of(t);
  const Region whole(Span{region.span.begin / 16 * 16, region.span.end});
  const at::Tensor bytes = whole.view(twin_of(storage_of(t))).clone();
  return region.view(bytes.storage(), whole.span.begin, true);
}

void run_node(const at::Tensor& out) {
  probed_node = out.grad_fn().get();
  const std::shared_ptr<void> forget(nullptr, [](void*) { probed_node = nullptr; });
  const c10::AutoGradMode no_grad(false);
  const autograd::variable_list grads = (*probed_node)({out.detach()});
  for (const auto& hook : probed_node->post_hooks()) (*hook)(grads, {});
}

void begin_unpacking(int64_t moment, int64_t first_node) {
  check_reads(frames.emplace_back(), {moment, first_node});
}

decltype(end_unpacking()) end_unpacking() {
  if (frames.empty() || frames.back().call) return {};
  const auto rerun = frames.back().rerun;
  pop_frame();
  return {rerun->stale, rerun->redrawn};
}

}  // namespace safe_ops::saved::stale_reads
