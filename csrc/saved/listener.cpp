#include "listener.h"

#include <ATen/ops/equal.h>
#include <torch/library.h>

#include "../torch_assumptions.h"
#include "cheap_ops.h"
#include "contents.h"
#include "draws.h"
#include "escapes.h"
#include "lock.h"
#include "schemas.h"
#include "stale_reads.h"
#include "watch.h"

namespace safe_ops::saved::listener {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

std::atomic<int64_t> users{0};  // Records.
// Even a write to what nothing saved then gets its site.
std::atomic<bool> is_careful{false};

// An argument that the running op changes.
struct Target {
  Target(const at::Tensor& t, Effect effect)
      : tensor(t), effect(effect), storage(storage_of(t)) {
    // A subclass's wrapper has no bytes. The ops on what it wraps are heard too.
    if (t.unsafeGetTensorImpl()->is_python_dispatch() || t.is_meta()) storage = nullptr;
    if (!storage) return;
    region = Region::of(t);
    if (effect == Effect::kOut && t.numel() == 0) {  // It may grow to any size.
      const int64_t end = int64_t(storage->nbytes());
      region = Region(Span{std::min(region.offset * region.item(), end), end});
    }
  }

  std::shared_ptr<Watch> watch() const {
    return storage && effect != Effect::kReshapes ? Watch::find(storage) : nullptr;
  }

  at::Tensor tensor;
  Effect effect;
  c10::StorageImpl* storage;
  Region region;
  bool is_exempt = false;  // What this very op has saved of it is.
  std::shared_ptr<VersionLog> versions;
  std::shared_ptr<Write>
      write;  // With `before`, to find out whether it changed a value.
  at::Tensor before;
};

// One op, from just before its kernel to just after.
class Scope {
 public:
  static inline thread_local Scope* innermost = nullptr;

  Scope(Trust trust, bool bumps_after)
      : trust(trust),
        outer_(std::exchange(innermost, this)),
        bumps_after_(bumps_after) {}
  ~Scope();

  bool is_outermost() const { return !outer_; }
  void announce();
  void follow_resizes(bool are_written);

  const Trust trust;
  c10::SmallVector<Target, 1> targets;
  std::vector<std::shared_ptr<Watch>> to_arm;
  std::vector<c10::Storage> to_arm_if_known;

 private:
  void set_aside(Target& target, const Writer& writer);

  Scope* const outer_;
  const bool bumps_after_;
  bool has_duties_ = false;
  std::vector<std::shared_ptr<Record>> to_watch_;
};

void Scope::announce() {
  // What torch's ops do to their temporaries is no part of the program's history.
  const bool is_inner = outer_ && outer_->trust == Trust::kTorch;
  bool is_awaited = is_careful && !is_inner && stale_reads::is_of_interest();
  std::optional<Lock> lock(std::in_place);
  for (Target& target : targets) {
    if (target.storage && target.effect != Effect::kReshapes)
      contents::forget(target.storage);
    target.versions = VersionLog::find(target.tensor);
    is_awaited |= (target.versions && target.versions->is_awaited()) || target.watch();
    has_duties_ |= target.versions || target.watch();
  }
  Writer writer;
  if (is_awaited) {
    lock.reset();
    writer = find_writer();
    lock.emplace();
  }
  for (Target& target : targets) {
    if (target.versions) target.versions->open(writer);
    if (has_duties_) set_aside(target, writer);
    if (is_inner || !target.storage) continue;
    if (target.effect == Effect::kReshapes) {
      stale_reads::note_reshape(target.tensor, writer.site);
    } else {
      stale_reads::note_write(target.tensor, target.region,
                              target.effect == Effect::kRefills, writer.site);
    }
  }
}

void Scope::set_aside(Target& target, const Writer& writer) {
  const auto watch = target.watch();
  // A freed storage holds nothing to lose, and the op is about to fail.
  if (!watch || target.region.span.end > int64_t(target.storage->nbytes())) return;
  if (target.is_exempt) {
    if (auto record = watch->take_back(target.tensor)) {
      record->is_unread = target.effect == Effect::kStatistics;
      if (!record->is_unread) to_watch_.push_back(std::move(record));
    }
  }
  // A Function may write through .data and then mark the tensor dirty. That moves a
  // version unexplained, after which only a whole copy can be trusted.
  if (!outer_ && !target.versions && stale_reads::in_function_forward())
    target.region = Region(Span{0, int64_t(target.storage->nbytes())});
  auto write = watch->before_write(target.region, writer, true);
  // Another op, such as a collective, may write after it has returned.
  if (!write || !watch->is_careful() || writer.is_capturing || trust == Trust::kNone ||
      !is_ordinary(target.tensor))
    return;
  const Unobserved unobserved;
  target.before =
      target.region.view(twin_of(target.storage)).clone(at::MemoryFormat::Contiguous);
  target.write = std::move(write);
}

bool has_changed(const Target& target) {
  const Unobserved unobserved;
  const auto bytes = [](const at::Tensor& t) {
    return Region(Span{0, int64_t(t.nbytes())}).view(t.storage());
  };
  const at::Tensor after = target.region.view(twin_of(target.storage));
  return !at::equal(bytes(target.before),
                    bytes(after.clone(at::MemoryFormat::Contiguous)));
}

// An `out` of the wrong shape is resized, and so reaches bytes that were not announced.
void Scope::follow_resizes(bool are_written) {
  for (Target& target : targets) {
    const auto watch = target.effect == Effect::kOut ? target.watch() : nullptr;
    if (!watch) continue;
    const Region region = Region::of(target.tensor);
    if (!region.bytes || target.region.covers(region)) continue;
    target.write = nullptr;
    if (are_written) {
      watch->lose(region, Loss::kNoCopy, {});
    } else {
      target.region =
          Region(Span{region.span.begin, int64_t(target.storage->nbytes())});
      watch->before_write(target.region, {}, true);
    }
  }
}

Scope::~Scope() {
  innermost = outer_;
  if (!has_duties_ && to_arm.empty() && to_arm_if_known.empty()) return;
  const Lock lock;
  // After a Function's forward, mark_dirty() moves the version once more.
  const int bumps = bumps_after_ + stale_reads::in_function_forward();
  for (Target& target : targets)
    if (target.versions) target.versions->close(bumps);
  for (const auto& watch : to_arm) watch->arm();
  for (const c10::Storage& storage : to_arm_if_known) {
    if (contents::are_known(storage.unsafeGetStorageImpl()))
      escapes::arm(storage.unsafeGetStorageImpl(), true);
  }
  for (const auto& record : to_watch_) record->start_watching();
  try {
    if (!std::uncaught_exceptions()) follow_resizes(true);
    for (Target& target : targets)
      if (target.write && !std::uncaught_exceptions())
        target.write->changes = has_changed(target);
  } catch (const std::exception&) {  // Out of memory. It counts as a change.
  }
  targets.clear();  // These must be freed under the lock.
  to_arm.clear();
  to_watch_.clear();
}

void collect(Scope& scope, const Roles& roles, c10::ArrayRef<c10::IValue> arguments) {
  const auto count = [&](auto is_counted) {
    return std::ranges::count_if(arguments, [&](const c10::IValue& value) {
      return value.isTensor() && value.toTensor().defined() &&
             is_counted(value.toTensor());
    });
  };
  roles.each_target(arguments, [&](const at::Tensor& t, Effect effect) {
    if (effect == Effect::kShares) {
      if (storage_of(t)) Watch::before_escape(storage_of(t));
      return;
    }
    Target& target = scope.targets.emplace_back(t, effect);
    if (effect != Effect::kStatistics && effect != Effect::kNoise) return;
    // It has just made a node, and has this tensor in no other role.
    target.is_exempt = c10::GradMode::is_enabled() &&
                       count([](auto& other) { return other.requires_grad(); }) > 0 &&
                       count([&](auto& other) { return other.is_same(t); }) == 1;
  });
}

// Most writes fill a result that an op has just allocated, and nothing knows of.
bool writes_only_a_temporary(const Roles& roles, c10::ArrayRef<c10::IValue> arguments) {
  if (roles.effects.size() != 1 || !arguments[roles.effects[0].first].isTensor())
    return false;
  const at::Tensor& t = arguments[roles.effects[0].first].toTensor();
  const c10::StorageImpl* storage = t.defined() ? storage_of(t) : nullptr;
  return storage && roles.effects[0].second != Effect::kOut && is_temporary(t) &&
         !is_weakly_held(t.storage());
}

// BackendSelect is below autograd, modes and subclasses, and is passed on every device.
struct Kernel final : c10::OperatorKernel {
  Roles roles;
  std::shared_ptr<const CheapOp> cheap;

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    keys =
        keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
    const auto run = [&] {
      if (contents::is_recording() && cheap)
        return cheap->record(*stack, [&] { hear(op, keys, stack); });
      roles.is_heard ? hear(op, keys, stack) : op.redispatchBoxed(keys, stack);
    };
    if (!roles.may_draw) return run();
    draws::around(torch::jit::last(*stack, op.schema().arguments().size()), run);
  }

  void hear(const c10::OperatorHandle& op, DispatchKeySet keys,
            torch::jit::Stack* stack) {
    // An op that has just been defined anew may still have the old one's kernel.
    if (!users || op.schema().arguments().size() != roles.arguments)
      return op.redispatchBoxed(keys, stack);
    const auto arguments = torch::jit::last(*stack, roles.arguments);
    if (writes_only_a_temporary(roles, arguments) || Unobserved::is_active())
      return op.redispatchBoxed(keys, stack);
    Scope scope(roles.trust, op.hasKernelForDispatchKey(DispatchKey::ADInplaceOrView) &&
                                 roles.trust == Trust::kTorch);
    collect(scope, roles, arguments);
    if (!scope.targets.empty()) scope.announce();
    op.redispatchBoxed(keys, stack);
  }
};

// `tensor.data = other` runs no op but this check, which goes no lower than autograd.
bool before_rebinding(const at::Tensor& t, const at::Tensor& other) {
  if (users && storage_of(t) &&
      !(storage_of(t) == storage_of(other) && Region::of(t) == Region::of(other))) {
    const int64_t site =
        is_careful && stale_reads::is_of_interest() ? find_writer().site : -1;
    const Lock lock;
    stale_reads::note_rebinding(t, site);
    if (const auto watch = Watch::find(storage_of(t))) watch->before_move(t);
  }
  return t.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(other.key_set());
}

// Never destroyed, since the dispatcher may be gone first at exit.
auto& registrations =
    *new std::map<std::string, std::pair<c10::RegistrationHandleRAII, Kernel*>>;
auto& pending_mutex = *new std::mutex;
auto& pending = *new std::vector<c10::OperatorName>;

void listen_to(const c10::OperatorName& name, Roles roles) {
  auto kernel = std::make_unique<Kernel>();
  Kernel* kept = kernel.get();
  kernel->roles = std::move(roles);
  auto handle = c10::Dispatcher::singleton().registerImpl(
      name, DispatchKey::BackendSelect,
      c10::KernelFunction::makeFromBoxedKernel(
          c10::BoxedKernel::makeFromFunctor(std::move(kernel))),
      std::nullopt, nullptr, "safe_ops's listener");
  registrations.emplace(c10::toString(name), std::pair(std::move(handle), kept));
}

int listen_to_pending(void*) {
  std::vector<c10::OperatorName> names;
  {
    const std::lock_guard lock(pending_mutex);
    names.swap(pending);
  }
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : names) {
    registrations.erase(c10::toString(name));  // It may be back with another schema.
    const auto op = dispatcher.findSchema(name);
    if (!op || op->hasKernelForDispatchKey(DispatchKey::BackendSelect)) continue;
    if (Roles roles = roles_of(op->schema()); roles.is_heard || roles.may_draw)
      listen_to(name, std::move(roles));
  }
  return 0;
}

// This is called under the dispatcher's lock, so the interpreter is left to finish the
// job, which it does before its next instruction.
struct Definitions final : c10::OpRegistrationListener {
  void onOperatorRegistered(const c10::OperatorHandle& op) override {
    const std::lock_guard lock(pending_mutex);
    if (pending.empty() && Py_IsInitialized())
      Py_AddPendingCall(listen_to_pending, nullptr);
    pending.push_back(op.operator_name());
  }
  void onOperatorDeregistered(const c10::OperatorHandle& op) override {
    onOperatorRegistered(op);
  }
};

}  // namespace

void install() {
  // This is told of the ops that exist already, too.
  [[maybe_unused]] static const auto* handle =
      new auto(c10::Dispatcher::singleton().addRegistrationListener(
          std::make_unique<Definitions>()));
  catch_up();
}

void catch_up() { listen_to_pending(nullptr); }

void hear_rebinding() {
  [[maybe_unused]] static const auto* library = [] {
    auto* made = new torch::Library(torch::Library::IMPL, "aten", std::nullopt,
                                    __FILE__, __LINE__);
    for (const auto key : {DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA})
      made->impl("_has_compatible_shallow_copy_type",
                 torch::dispatch(key, TORCH_FN(before_rebinding)));
    return made;
  }();
}

void hear_cheap_ops(const Replays& replays) {
  catch_up();
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    auto cheap = op ? CheapOp::find(*op, replays) : nullptr;
    if (!cheap) continue;
    if (!op->hasKernelForDispatchKey(DispatchKey::BackendSelect))
      listen_to(name, roles_of(op->schema()));
    if (const auto found = registrations.find(c10::toString(name));
        found != registrations.end())
      found->second.second->cheap = std::move(cheap);
  }
}

bool is_inside_an_op() { return Scope::innermost; }

void retain(bool careful) {
  ++users;
  if (careful) is_careful = true;
}

void release() {
  if (--users) return;
  is_careful = false;
}

void around_write(const at::Tensor& t, c10::function_ref<void()> write) {
  if (!users) return write();
  Scope scope(Trust::kNone, false);
  scope.targets.emplace_back(t, Effect::kWrites);
  scope.announce();
  write();
}

bool vouches_for(c10::StorageImpl* storage) {
  Scope* scope = Scope::innermost;
  // With the GIL held, the caller is a kernel that somebody has written in Python.
  if (!scope || scope->trust == Trust::kNone ||
      (scope->trust == Trust::kTorch && Lock::holds_gil()))
    return false;
  const Lock lock;
  scope->follow_resizes(false);
  if (contents::are_known(storage)) {
    c10::raw::intrusive_ptr::incref(storage);
    scope->to_arm_if_known.emplace_back(
        c10::intrusive_ptr<c10::StorageImpl>::reclaim(storage));
  }
  if (auto watch = Watch::find(storage)) scope->to_arm.push_back(std::move(watch));
  return true;
}

}  // namespace safe_ops::saved::listener
