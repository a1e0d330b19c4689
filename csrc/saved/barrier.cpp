#include "barrier.h"

#include <ATen/SequenceNumber.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/function.h>
#include <torch/library.h>

#include <mutex>

#include "../ordinary.h"

namespace safe_ops::guard {

Writer (*find_writer)(bool) = nullptr;

namespace {

struct Watch {
  std::vector<Saved*> records;
  c10::Allocator* allocator;
  size_t nbytes;
};

// Never take the GIL with this mutex held: records are destroyed under the GIL.
std::recursive_mutex& mutex = *new std::recursive_mutex;
auto& watches = *new std::unordered_map<c10::StorageImpl*, Watch>;
// Parameters that were copied, perhaps only because a kernel read them through a
// writable pointer. The next in-place op on one is a better suspect.
auto& suspects = *new std::unordered_multimap<c10::StorageImpl*, Saved*>;
std::atomic<size_t> suspect_count{0};
std::atomic<int64_t> ticks{0}, last_copy{0};

at::Tensor view_of(c10::Storage storage, caffe2::TypeMeta type, at::IntArrayRef sizes,
                   at::IntArrayRef strides, int64_t offset) {
  std::optional<c10::InferenceMode> normal;
  if (c10::InferenceMode::is_enabled()) normal.emplace(false);
  const auto key = storage.device_type() == c10::kCPU ? c10::DispatchKey::CPU
                                                      : c10::DispatchKey::CUDA;
  at::Tensor t = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), type);
  t.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return t;
}

}  // namespace

struct Barrier {
  // A storage can be freed and refilled without handing out a writable pointer. The
  // refill must allocate, though, and at that moment the storage is still seen short.
  struct Allocator final : c10::Allocator {
    c10::Allocator* inner;
    explicit Allocator(c10::Allocator* wrapped) : inner(wrapped) {}

    c10::DataPtr allocate(size_t bytes) override {
      let_go_of_freed_storages();
      return inner->allocate(bytes);
    }
    bool is_simple_data_ptr(const c10::DataPtr& data) const override {
      return inner->is_simple_data_ptr(data);
    }
    c10::DeleterFnPtr raw_deleter() const override { return inner->raw_deleter(); }
    void copy_data(void* to, const void* from, size_t bytes) const override {
      inner->copy_data(to, from, bytes);
    }
  };

  static c10::Allocator* listening(c10::Allocator* inner) {
    static auto& wrappers = *new std::vector<Allocator*>;
    for (Allocator* wrapper : wrappers)
      if (wrapper->inner == inner || wrapper == inner) return wrapper;
    return wrappers.emplace_back(new Allocator(inner));
  }

  static void let_go_of_freed_storages() {
    const std::lock_guard lock(mutex);
    std::vector<c10::StorageImpl*> freed;
    for (const auto& [storage, watch] : watches)
      if (storage->nbytes() < watch.nbytes) freed.push_back(storage);
    for (c10::StorageImpl* storage : freed) {
      for (Saved* record : disarm(storage).records) record->state = State::kUnwatched;
      storage->clear_materializer();
    }
  }

  static bool arm(Saved& record, c10::StorageImpl* storage) {
    const std::lock_guard lock(mutex);
    auto found = watches.find(storage);
    if (found == watches.end()) {
      if (storage->has_materializer()) return false;
      found = watches.emplace(storage, Watch{{}, storage->allocator(), 0}).first;
      storage->set_allocator(listening(storage->allocator()));
      storage->set_materializer(before_write);
    }
    Watch& watch = found->second;
    watch.nbytes = std::max(watch.nbytes, storage->nbytes());
    record.slot_ = watch.records.size();
    watch.records.push_back(&record);
    return true;
  }

  // Leaves the materializer set, so that another writer waits for the mutex.
  static Watch disarm(c10::StorageImpl* storage) {
    Watch watch = std::move(watches.extract(storage).mapped());
    storage->set_allocator(watch.allocator);
    return watch;
  }

  static void release(Saved& record) {
    const std::lock_guard lock(mutex);
    c10::StorageImpl* storage = record.storage_._unsafe_get_target();
    if (record.state != State::kWatched) {
      const auto [first, last] = suspects.equal_range(storage);
      const auto found =
          std::find_if(first, last, [&](auto& s) { return s.second == &record; });
      if (found != last) suspects.erase(found), --suspect_count;
      return;
    }
    auto& records = watches.at(storage).records;
    records.back()->slot_ = record.slot_;
    records[record.slot_] = records.back();
    records.pop_back();
    record.state = State::kUnwatched;
    if (!records.empty()) return;
    disarm(storage);
    storage->clear_materializer();
  }

  static bool any_unexplained(c10::StorageImpl* storage) {
    const std::lock_guard lock(mutex);
    const auto found = watches.find(storage);
    return found != watches.end() &&
           std::ranges::any_of(found->second.records, &Saved::version_unexplained);
  }

  static void before_write(c10::StorageImpl* storage) {
    const Writer writer = find_writer(any_unexplained(storage));
    const std::lock_guard lock(mutex);
    const auto found = watches.find(storage);
    if (found == watches.end()) return;
    // A copy can run out of memory. The write then fails, with the barrier still armed.
    const bool freed = storage->nbytes() < found->second.nbytes;
    if (!freed && !writer.is_capturing)
      copy_all(storage, found->second.records, writer);
    for (Saved* record : disarm(storage).records) {
      record->site = writer.site;
      if (record->is_parameter) suspects.emplace(storage, record), ++suspect_count;
      const bool too_late = record->version_unexplained() && !writer.bumps_first;
      record->state = freed                 ? State::kUnwatched
                      : writer.is_capturing ? State::kCaptured
                      : too_late            ? State::kUnexplained
                                            : State::kCopied;
    }
  }

  static void copy_all(c10::StorageImpl* storage, const std::vector<Saved*>& records,
                       const Writer& writer) {
    // This runs inside some other kernel, whose modes and transforms are not ours.
    const c10::impl::ForceDispatchKeyGuard bare(
        c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
        c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    // Read through a second storage, which has no barrier to trip.
    const c10::Storage source(
        c10::Storage::use_byte_size_t{}, storage->nbytes(),
        c10::DataPtr(const_cast<void*>(storage->data()), storage->device()));

    std::map<std::vector<int64_t>, at::Tensor> made;
    for (Saved* record : records) {
      at::DimVector sizes = record->sizes;
      for (size_t d = 0; d < sizes.size(); ++d)
        if (record->strides[d] == 0) sizes[d] = 1;
      const at::Tensor part =
          view_of(source, record->type_, sizes, record->strides, record->offset_);
      // Dense views of the same bytes, such as a weight and its transpose, share a
      // copy.
      const bool dense = part.is_non_overlapping_and_dense();
      std::vector<int64_t> key{record->offset_, part.numel(),
                               int64_t(part.scalar_type())};
      if (!dense) {
        key.insert(key.end(), sizes.begin(), sizes.end());
        key.insert(key.end(), record->strides.begin(), record->strides.end());
      }
      at::Tensor& copy = made[key];
      const bool is_new = !copy.defined();
      if (is_new) copy = part.clone();
      record->copy_ = view_of(copy.storage(), record->type_, sizes,
                              dense ? part.strides() : copy.strides(), 0);
      record->copied_at = now();

      if (writer.is_batch_norm && record->next_node == at::sequence_number::peek() &&
          !record->requires_grad)
        continue;
      last_copy = record->copied_at;
      if (!is_new) continue;
      Ledger::Total& total = record->ledger_->by_site[writer.site];
      total.count += 1;
      total.bytes += copy.nbytes();
    }

    // The copies are on the writer's stream, ahead of its write. Backward may use
    // another.
    if (storage->device_type() == c10::kCPU) return;
    const auto copied = std::make_shared<c10::Event>(storage->device_type());
    copied->record(c10::impl::VirtualGuardImpl(storage->device_type())
                       .getStream(storage->device()));
    for (Saved* record : records) record->copied_ = copied;
  }

  // Runs below the kernel that is about to bump the version, and expects that bump.
  static void before_inplace_op(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                torch::jit::Stack* stack) {
    const at::Tensor& self =
        (stack->end() - op.schema().arguments().size())->toTensor();
    if (is_ordinary(self) && !self.is_inference()) {
      c10::StorageImpl* storage = self.storage().unsafeGetStorageImpl();
      if (suspect_count) blame_caller(storage);
      if (storage->has_materializer() && expect_bump(storage, self._version()) &&
          op.schema().name() == "aten::set_")
        storage->mutable_data();  // The version is about to follow another storage.
    }
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER,
                                                  c10::DispatchKey::BackendSelect),
                       stack);
  }

  static void blame_caller(c10::StorageImpl* storage) {
    std::unique_lock lock(mutex);
    if (!suspects.contains(storage)) return;
    lock.unlock();
    const int64_t site = find_writer(false).site;
    lock.lock();
    const auto [first, last] = suspects.equal_range(storage);
    for (auto suspect = first; suspect != last; ++suspect)
      if (!suspect->second->version_moved()) suspect->second->site = site;
    suspects.erase(first, last);
    suspect_count = suspects.size();
  }

  static bool expect_bump(c10::StorageImpl* storage, uint32_t version) {
    const std::lock_guard lock(mutex);
    const auto found = watches.find(storage);
    if (found == watches.end()) return false;
    for (Saved* record : found->second.records) {
      // One of these ops may call another, and the pair still bumps only once.
      if (record->counter_.current_version() == version &&
          !record->version_unexplained())
        record->announced_ = version + 1 - record->version_;
    }
    return true;
  }
};

int64_t now() { return ++ticks; }

std::map<int64_t, Ledger::Total> Ledger::totals() const {
  const std::lock_guard lock(mutex);
  return by_site;
}

bool Saved::can_watch(const at::Tensor& t) {
  return is_ordinary(t) && !t.is_inference() && is_private(t.storage());
}

Saved::Saved(const at::Tensor& t)
    : sizes(t.sizes()),
      strides(t.strides()),
      requires_grad(t.requires_grad()),
      next_node(at::sequence_number::peek()),
      saved_at(now()),
      storage_(t.storage().getWeakStorageImpl()),
      offset_(t.storage_offset()),
      type_(t.dtype()),
      counter_(t.unsafeGetTensorImpl()->version_counter()),
      version_(counter_.current_version()) {
  const at::TensorBase& base = t.is_view() ? t._base() : t;
  if (const auto& node = base.grad_fn()) producer = int64_t(node->sequence_nr());
  is_parameter = base.requires_grad() && producer < 0;
}

std::shared_ptr<Saved> Saved::watch(const at::Tensor& t, std::shared_ptr<Ledger> ledger,
                                    bool keep_alive) {
  std::shared_ptr<Saved> record(new Saved(t));
  record->ledger_ = std::move(ledger);
  if (keep_alive) record->kept_ = t.storage();
  if (Barrier::arm(*record, t.storage().unsafeGetStorageImpl())) return record;
  record->state = State::kUnwatched;
  return nullptr;
}

void Saved::unwatch() { Barrier::release(*this); }

bool Saved::may_follow_a_copy() const {
  return last_copy > saved_at || ledger_->has_blind_spot;
}

at::Tensor Saved::live() const {
  c10::Storage storage = kept_ ? kept_ : c10::Storage(storage_.lock());
  if (!storage) return {};
  at::Tensor t = view_of(std::move(storage), type_, sizes, strides, offset_);
  t.unsafeGetTensorImpl()->set_version_counter(counter_);
  return t;
}

at::Tensor Saved::copy() const {
  const std::lock_guard lock(mutex);
  if (copied_) {
    const c10::impl::VirtualGuardImpl device(copy_.device().type());
    const c10::Stream stream = device.getStream(copy_.device());
    copied_->block(stream);
    device.recordDataPtrOnStream(copy_.storage().data_ptr(), stream);
  }
  return copy_;
}

void listen_to_inplace_ops() {
  // Registered for good, under a key at which these ops have no kernel of their own.
  [[maybe_unused]] static const auto* library = [] {
    auto* made =
        new torch::Library(torch::Library::IMPL, "aten",
                           c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
    auto& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const auto op = dispatcher.findSchema(name);
      if (!op || !name.name.starts_with("aten::") || !name.name.ends_with("_") ||
          !op->hasKernelForDispatchKey(c10::DispatchKey::ADInplaceOrView) ||
          op->hasKernelForDispatchKey(c10::DispatchKey::BackendSelect) ||
          op->schema().arguments().at(0).type() != c10::TensorType::get())
        continue;
      made->impl(
          c10::toString(name).c_str(),
          torch::CppFunction::makeFromBoxedFunction<Barrier::before_inplace_op>());
    }
    return made;
  }();
}

}  // namespace safe_ops::guard
