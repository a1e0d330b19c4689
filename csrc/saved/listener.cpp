#include "listener.h"

#include <ATen/ops/equal.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include "../ordinary.h"
#include "history.h"
#include "lock.h"
#include "schemas.h"
#include "watch.h"

namespace safe_ops::saved::listener {
namespace {

// An argument that the running op changes.
struct Target {
  at::Tensor tensor;
  Effect effect;
  c10::StorageImpl* storage;
  Region region;
  uint32_t version = 0;
  bool is_sole = true;  // No other argument is the same tensor.
  std::shared_ptr<Tally> tally;
  std::shared_ptr<Write>
      write;  // With `before`, to find out whether it changed a value.
  at::Tensor before;

  bool writes_bytes() const {
    return storage && effect != Effect::kReshapes && effect != Effect::kRebinds;
  }
};

enum class Kind { kTorchOp, kOurOp, kOtherOp, kFunction };

// What is left to do when an op ends. Most ops have none.
struct Duties {
  std::vector<Target> targets;
  std::vector<std::shared_ptr<Watch>> to_arm;
  std::vector<std::shared_ptr<Record>> to_watch;
};

struct Scope {
  const at::RecordFunction* call;
  Kind kind;
  std::unique_ptr<Duties> duties;

  Duties& ensured() { return *(duties ? duties : duties = std::make_unique<Duties>()); }
};

struct Thread {
  std::vector<Scope> scopes;
  // By the address of the name in a schema that is never unregistered.
  std::unordered_map<const char*, Roles> roles;
  int guards = 0;
};
thread_local Thread this_thread;

int64_t users = 0;
std::atomic<bool> is_careful{
    false};  // Even a write to what nothing saved gets its site.
at::CallbackHandle handle;

uint32_t version_of(const at::Tensor& t) {
  const c10::VariableVersion& counter = t.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

template <class Visit>
void each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList() && !value.isIntList()) {
    for (const c10::IValue& item : value.toListRef()) each_tensor(item, visit);
  }
}

Target target_of(const at::Tensor& t, Effect effect) {
  Target target{t, effect, storage_of(t)};
  target.version = version_of(target.tensor);
  // A subclass's wrapper has no bytes. The ops on what it wraps are heard in their
  // turn.
  if (t.unsafeGetTensorImpl()->is_python_dispatch() || t.is_meta())
    target.storage = nullptr;
  if (!target.storage) return target;
  target.region = Region::of(t);
  if (effect == Effect::kOut && t.numel() == 0) {
    const int64_t end = int64_t(target.storage->nbytes());
    target.region =
        Region(Span{std::min(target.region.offset * target.region.item(), end), end});
  }
  return target;
}

void set_aside(Target& target, const Writer& writer) {
  const auto watch = target.writes_bytes() ? Watch::find(target.storage) : nullptr;
  // A freed storage holds nothing to lose, and the op is about to fail.
  if (!watch || target.region.span.end > int64_t(target.storage->nbytes())) return;
  auto write = watch->before_write(target.region, writer, true);
  if (!write || !watch->is_careful() || writer.is_capturing ||
      !is_ordinary(target.tensor))
    return;
  const Unobserved unobserved;
  target.before =
      target.region.view(twin_of(target.storage)).clone(at::MemoryFormat::Contiguous);
  target.write = std::move(write);
}

// mark_dirty() moves an input's version once more, after the Function's own ops.
void excuse_mark_dirty(Thread& thread, const Target& target, const Writer& writer) {
  for (Scope& scope : thread.scopes) {
    if (scope.kind != Kind::kFunction || !scope.duties) continue;
    for (Target& input : scope.duties->targets) {
      if (input.storage != target.storage || input.tally) continue;
      if ((input.tally = Tally::find(input.tensor))) input.tally->open(writer);
    }
  }
}

void announce(Thread& thread, std::vector<Target>& targets, bool is_inner) {
  bool is_awaited = is_careful && history::is_kept() && !is_inner;
  {
    const Lock lock;
    for (const Target& target : targets) {
      const auto tally = Tally::find(target.tensor);
      is_awaited |= (tally && tally->is_awaited()) ||
                    (target.writes_bytes() && Watch::find(target.storage));
    }
  }
  const Writer writer = is_awaited ? find_writer() : Writer{};
  const Lock lock;
  for (Target& target : targets) {
    const at::Tensor& t = target.tensor;
    if ((target.tally = Tally::find(t))) target.tally->open(writer);
    if (target.writes_bytes()) excuse_mark_dirty(thread, target, writer);
    set_aside(target, writer);
    if (is_inner || !target.storage) continue;
    if (target.writes_bytes()) {
      history::note_write(t, target.region, target.effect == Effect::kRefills,
                          writer.site);
    } else {
      history::note_reshape(t, writer.site);
    }
  }
}

void start_op(Thread& thread, const Roles& roles,
              c10::ArrayRef<const c10::IValue> inputs) {
  // A boxed call shows its caller's whole stack.
  if (inputs.size() > roles.arguments)
    inputs = inputs.slice(inputs.size() - roles.arguments);
  // What one of torch's ops does to its temporaries is no part of the program's
  // history.
  const size_t depth = thread.scopes.size();
  const bool is_inner = depth > 1 && thread.scopes[depth - 2].kind == Kind::kTorchOp;
  const bool is_training =
      roles.training < 0 || size_t(roles.training) >= inputs.size() ||
      !inputs[roles.training].isBool() || inputs[roles.training].toBool();
  std::vector<Target> targets;
  for (const auto& [place, effect] : roles.effects) {
    if (place >= inputs.size() || (effect == Effect::kStatistics && !is_training))
      continue;
    each_tensor(inputs[place], [&, effect = effect](const at::Tensor& t) {
      if (effect == Effect::kShares) {
        if (storage_of(t)) Watch::before_escape(storage_of(t));
        return;
      }
      if (effect == Effect::kRebinds && storage_of(t)) {
        const at::Tensor& other = inputs[1].toTensor();
        if (storage_of(t) == storage_of(other) && Region::of(t) == Region::of(other))
          return;
      }
      targets.push_back(target_of(t, effect));
      if (effect == Effect::kStatistics || effect == Effect::kNoise) {
        targets.back().is_sole = 1 == std::ranges::count_if(inputs, [&](const auto& v) {
                                   return v.isTensor() && v.toTensor().is_same(t);
                                 });
      }
    });
  }
  if (!is_inner && history::is_checking()) {
    for (const c10::IValue& input : inputs) {
      each_tensor(input, [&](const at::Tensor& t) {
        const auto is_it = [&](const Target& target) {
          return target.tensor.is_same(t);
        };
        if (std::ranges::none_of(targets, is_it)) history::note_read(t, roles.is_view);
      });
    }
  }
  if (targets.empty()) return;
  // Finding the writer runs Python, whose own ops may move the scopes.
  Duties& duties = thread.scopes.back().ensured();
  duties.targets = std::move(targets);
  announce(thread, duties.targets, is_inner);
}

std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& call) {
  Thread& thread = this_thread;
  const char* name = call.name();
  auto known = thread.roles.find(name);
  if (known != thread.roles.end()) {
    thread.scopes.push_back({&call, *name == 'a' ? Kind::kTorchOp : Kind::kOurOp});
    if (!known->second.effects.empty() || history::is_checking())
      start_op(thread, known->second, call.inputs());
  } else if (const auto schema = call.operator_schema()) {
    const Roles roles = roles_of(*schema);
    if (schema->name().starts_with("aten::") ||
        schema->name().starts_with("safe_ops::")) {
      thread.roles.emplace(name, roles);
      return on_start(call);
    }
    thread.scopes.push_back({&call, Kind::kOtherOp});
    start_op(thread, roles, call.inputs());
  } else if (call.seqNr() >= 0) {  // The forward of a Python Function.
    thread.scopes.push_back({&call, Kind::kFunction});
    for (const c10::IValue& input : call.inputs()) {
      if (input.isTensor() && input.toTensor().defined()) {
        const at::Tensor& t = input.toTensor();
        // It may hand them to a kernel that is no op.
        if (history::is_checking()) history::note_read(t, false);
        thread.scopes.back().ensured().targets.push_back(
            {t, Effect::kNothing, storage_of(t)});
      }
    }
  }
  return nullptr;
}

bool has_changed(const Target& target) {
  const Unobserved unobserved;
  const auto bytes = [](const at::Tensor& t) { return t.view(-1).view(at::kByte); };
  const at::Tensor after = target.region.view(twin_of(target.storage)).contiguous();
  return !at::equal(bytes(target.before),
                    bytes(after.clone(at::MemoryFormat::Contiguous)));
}

// An `out` of the wrong shape is resized, and so reaches bytes that were not announced.
void follow_resize(Target& target, bool is_written) {
  if (target.effect != Effect::kOut || !target.storage) return;
  const auto watch = Watch::find(target.storage);
  const Region region = Region::of(target.tensor);
  if (!watch || target.region.covers(region)) return;
  if (is_written) {
    watch->lose(region, Loss::kNoCopy, {});
  } else {
    const Span rest{std::min(region.span.begin, target.region.span.begin),
                    int64_t(target.storage->nbytes())};
    watch->before_write(target.region = Region(rest), {}, true);
    target.write = nullptr;
  }
}

void on_end(const at::RecordFunction& call, at::ObserverContext*) {
  Thread& thread = this_thread;
  if (thread.scopes.empty() || thread.scopes.back().call != &call) return;
  const Kind kind = thread.scopes.back().kind;
  std::unique_ptr<Duties> duties = std::move(thread.scopes.back().duties);
  thread.scopes.pop_back();
  if (kind == Kind::kFunction && thread.guards) history::note_function(call);
  if (!duties) return;
  const Lock lock;
  const auto finished = std::move(duties);  // So that it is freed under the lock.
  for (Target& target : finished->targets)
    if (target.tally) target.tally->close();
  for (const auto& watch : finished->to_arm) watch->arm();
  for (const auto& record : finished->to_watch) record->start_watching();
  for (Target& target : finished->targets) {
    follow_resize(target, true);
    // Another op, such as a collective, may write after it has returned.
    if (target.write && kind != Kind::kOtherOp)
      target.write->changes = has_changed(target);
  }
}

Target* exempt_target(const at::Tensor& t, Effect effect) {
  auto& scopes = this_thread.scopes;
  if (scopes.empty() || !scopes.back().duties) return nullptr;
  for (Target& target : scopes.back().duties->targets) {
    if (target.tensor.is_same(t) && target.effect == effect && target.is_sole)
      return &target;
  }
  return nullptr;
}

}  // namespace

void retain() {
  if (users++) return;
  handle = at::addGlobalCallback(at::RecordFunctionCallback(on_start, on_end)
                                     .needsInputs(true)
                                     .scopes({at::RecordScope::FUNCTION}));
}

void release() {
  if (--users) return;
  at::removeCallback(handle);
  is_careful = false;
  history::forget();
}

void count_guard(int change, const Ledger& ledger) {
  const Lock lock;
  this_thread.guards += change;
  if (ledger.is_careful) is_careful = true;
  change > 0 ? retain() : release();
}

void announce_and_bump(const at::Tensor& t) {
  static const auto& schema =
      *new auto(torch::jit::parseSchema("custom_op::write(Tensor(a!) x) -> ()"));
  at::RecordFunction call;
  const c10::IValue input(t);
  call.before(schema, c10::ArrayRef(input));
  if (!t.is_inference()) t.unsafeGetTensorImpl()->bump_version();
}

bool will_fill(const at::Tensor& t) { return exempt_target(t, Effect::kNoise); }

void admit(const std::shared_ptr<Record>& record, const at::Tensor& t) {
  auto& scopes = this_thread.scopes;
  if ((record->is_unread = exempt_target(t, Effect::kStatistics))) return;
  if (will_fill(t)) return scopes.back().duties->to_watch.push_back(record);
  record->start_watching();
  // An op saves its inputs after it has announced its writes, and before it makes them.
  if (scopes.empty() || !scopes.back().duties || scopes.back().kind == Kind::kFunction)
    return;
  for (Target& target : scopes.back().duties->targets) {
    if (!target.writes_bytes() || target.storage != storage_of(t) ||
        target.version != version_of(target.tensor))
      continue;
    const Writer writer = find_writer();
    const Lock lock;
    if (!target.tally && (target.tally = Tally::find(target.tensor)))
      target.tally->open(writer);
    if (target.tally) target.tally->blame(writer);
    set_aside(target, writer);
  }
}

bool vouches_for(c10::StorageImpl* storage) {
  auto& scopes = this_thread.scopes;
  if (scopes.empty()) return false;
  // With the GIL held, the caller may be a hook or a mode that runs inside the op.
  const Kind kind = scopes.back().kind;
  if (kind != Kind::kOurOp && (kind != Kind::kTorchOp || Lock::holds_gil()))
    return false;
  const Lock lock;
  Duties& duties = scopes.back().ensured();
  for (Target& target : duties.targets)
    if (target.storage == storage) follow_resize(target, false);
  if (auto watch = Watch::find(storage)) duties.to_arm.push_back(std::move(watch));
  return true;
}

}  // namespace safe_ops::saved::listener
