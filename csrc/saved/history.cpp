#include "history.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <deque>

#include "lock.h"
#include "memory.h"
#include "writer.h"

namespace safe_ops::saved::history {
namespace {

namespace autograd = torch::autograd;

struct Note {
  int64_t tick = 0, site = -1;
  Region region;
  bool is_certain = true, is_differentiable = false;
};
// Beyond this the oldest notes of a storage are merged.
constexpr size_t kMostNotes = 16;
// Functions whose backward never runs are forgotten, oldest first, beyond this.
constexpr size_t kMostFunctions = 1 << 18;

std::atomic<bool> is_on{false};
at::CallbackHandle handle;
auto& writes = *new WeakMap<c10::StorageImpl, std::vector<Note>>;
auto& reshapes = *new WeakMap<c10::TensorImpl, Note>;
// When each forward ended, by its sequence number and its thread.
auto& functions = *new std::map<std::pair<int64_t, uint64_t>, int64_t>;

// A node's backward, or foreign unpack hooks.
struct Frame {
  const at::RecordFunction* call = nullptr;
  bool records_graph = false;
  autograd::Node* node = nullptr;
  std::shared_ptr<Rerun> rerun;  // Null where reads are not checked.
  bool is_reported = false;
  std::vector<c10::StorageImpl*> gradients;
};
thread_local std::vector<Frame> frames;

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

std::unique_ptr<at::ObserverContext> on_backward(const at::RecordFunction& call) {
  autograd::Node* node = autograd::get_current_node().get();
  if (is_checking()) report(frames.back());  // A backward within a backward.
  for (const Frame& outer : frames) {  // It must stop before it reaches any parameter.
    if (outer.node && outer.rerun && outer.rerun->stale &&
        outer.rerun->stale->is_certain)
      judge_after(node, outer.rerun);
  }
  Frame& frame = frames.emplace_back(Frame{&call, c10::GradMode::is_enabled(), node});
  const Lock lock;
  const auto found = functions.find({call.seqNr(), call.forwardThreadId()});
  if (found == functions.end()) return nullptr;
  frame.rerun = std::make_shared<Rerun>(
      Rerun{found->second, call.seqNr(), autograd::get_current_graph_task_id()});
  for (const c10::IValue& input : call.inputs())
    if (input.isTensor()) frame.gradients.push_back(storage_of(input.toTensor()));
  if (!autograd::get_current_graph_task_keep_graph()) functions.erase(found);
  return nullptr;
}

void after_backward(const at::RecordFunction& call, at::ObserverContext*) {
  // An interrupt can have left an unpacking frame above it.
  const auto found = std::ranges::find(frames, &call, &Frame::call);
  frames.erase(found, frames.end());
}

bool is_parameter(const at::Tensor& t) {
  const at::TensorBase& base = t.is_view() ? t._base() : t;
  return base.requires_grad() && base.is_leaf();
}

bool in_backward() { return autograd::get_current_graph_task_id() >= 0; }

// The first note since this moment that may touch t, or a certain one if there is any.
const Note* accuser(const at::Tensor& t, int64_t moment) {
  const auto* notes = storage_of(t) ? writes.find(storage_of(t)) : nullptr;
  if (!notes || notes->back().tick < moment) return nullptr;
  const Region region = Region::of(t);
  const Note* found = nullptr;
  for (const Note& note : *notes) {
    const bool is_better = !found || (note.is_certain && !found->is_certain);
    if (note.tick > moment && is_better && note.region.may_overlap(region))
      found = &note;
  }
  return found;
}

}  // namespace

bool is_kept() { return is_on; }

void keep() {
  const Lock lock;
  if (is_on.exchange(true)) return;
  handle = at::addGlobalCallback(at::RecordFunctionCallback(on_backward, after_backward)
                                     .needsInputs(true)
                                     .scopes({at::RecordScope::BACKWARD_FUNCTION}));
}

void forget() {
  if (!is_on.exchange(false)) return;
  at::removeCallback(handle);
  writes.clear();
  reshapes.clear();
  functions.clear();
}

void note_function(const at::RecordFunction& forward) {
  if (!c10::GradMode::is_enabled()) return;
  keep();
  const Lock lock;
  functions[{forward.seqNr(), forward.threadId()}] = now();
  if (functions.size() > kMostFunctions) functions.erase(functions.begin());
}

void note_write(const at::Tensor& t, const Region& region, bool refills, int64_t site) {
  if (!is_on || !region.bytes) return;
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
  const Note note{now(), site, region, !refills || t.requires_grad(),
                  t.requires_grad()};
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
  if (!is_on) return;
  // Sharded training takes a weight away after the forward, and backward gives it back.
  if (in_backward()) return reshapes.erase(t.unsafeGetTensorImpl());
  reshapes[t.unsafeGetTensorImpl()] = {now(), site, {}, true, t.requires_grad()};
}

bool is_checking() { return is_on && !frames.empty() && frames.back().rerun; }

void note_read(const at::Tensor& t, bool is_view) {
  Frame& frame = frames.back();
  Rerun& rerun = *frame.rerun;
  if (c10::GradMode::is_enabled() && !frame.records_graph) report(frame);
  if (rerun.stale && rerun.stale->is_certain) return;
  const Lock lock;
  const Note* note = reshapes.find(t.unsafeGetTensorImpl());
  if (!note || note->tick < rerun.moment)
    note = is_view ? nullptr : accuser(t, rerun.moment);
  if (!note || std::ranges::count(frame.gradients, storage_of(t))) return;
  // A backward may mean to read a buffer as it is now, such as a loss scale. That is a
  // fault only if it turns out to be recomputing.
  rerun.stale = {note->site, is_parameter(t), note->is_certain, t.sizes().vec()};
  if (note->is_differentiable) report(frame);
}

at::Tensor unmistakable(at::Tensor t) {
  if (!t.defined() || !is_checking() || !accuser(t, frames.back().rerun->moment))
    return t;
  const Unobserved unobserved;
  const Region region = Region::of(t);
  const Region whole(Span{region.span.begin / 16 * 16, region.span.end});
  const at::Tensor bytes = whole.view(twin_of(storage_of(t))).clone();
  return region.view(bytes.storage(), whole.span.begin, true);
}

void begin_unpacking(int64_t moment) {
  frames.push_back({nullptr, false, nullptr, std::make_shared<Rerun>(Rerun{moment})});
}

std::optional<StaleRead> end_unpacking() {
  if (frames.empty() || frames.back().call) return {};
  const auto rerun = std::move(frames.back().rerun);
  frames.pop_back();
  return rerun->stale;
}

}  // namespace safe_ops::saved::history
