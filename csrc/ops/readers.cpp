#include "readers.h"

#include <pthread.h>

#include <mutex>
#include <unordered_map>

#include "../torch_assumptions.h"
#include "python.h"

namespace safe_ops::readers {
namespace {

std::mutex& list_mutex = []() -> std::mutex& {
  pthread_atfork([] { list_mutex.lock(); }, [] { list_mutex.unlock(); },
                 [] { list_mutex.unlock(); });
  return *new std::mutex;
}();
Watch* newest = nullptr;
std::atomic<int> backwards{0};
// The sequence number of the first node after this thread's latest block.
thread_local int64_t latest_block = -1;

// What is kept takes the GIL when it goes, so it must not go while the mutex is held.
struct Watched {
  size_t watches = 0;
  std::shared_ptr<void> kept;
};
auto& watched = *new std::unordered_map<int64_t, Watched>;

int64_t identity(const c10::weak_intrusive_ptr<c10::StorageImpl>& storage) {
  return int64_t(storage._unsafe_get_target());
}

}  // namespace

void note_block() {
  latest_block = at::sequence_number::peek();
  const std::lock_guard lock(list_mutex);
  for (Watch* w = newest; w && !std::exchange(w->has_met_block_, true); w = w->next_)
    for (auto& entry : w->entries_)
      entry.version_at_block = entry.counter.current_version();
}

decltype(begin_backward()) begin_backward() {
  ++backwards;
  decltype(begin_backward()) found;
  std::vector<at::Tensor> tensors;  // They must outlive the lock.
  const std::lock_guard lock(list_mutex);
  for (const Watch* watch = newest; watch; watch = watch->next_) {
    for (const auto& entry : watch->entries_) {
      const uint32_t version = entry.counter.current_version();
      if (version == entry.version) continue;
      // Usually only the tensor itself is left, because a later op has saved it.
      if (entry.tensor && entry.storage.use_count() == 1) {
        const at::Tensor& t = tensors.emplace_back(entry.tensor->lock());
        if (t.defined() &&
            t.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl() ==
                entry.storage._unsafe_get_target() &&
            !python_holds(t))
          continue;
      }
      if (auto alive = entry.storage.lock())
        found.emplace_back(std::move(alive), version, entry.made);
    }
  }
  return found;
}

void end_backward() { --backwards; }

void keep_while_watched(int64_t storage, std::shared_ptr<void> object) {
  const std::lock_guard lock(list_mutex);
  if (const auto found = watched.find(storage); found != watched.end())
    found->second.kept.swap(object);
}

void Watch::end() {
  if (!link_) return;
  c10::SmallVector<decltype(watched.extract(0)), 1> unwatched;
  const std::lock_guard lock(list_mutex);
  if ((*link_ = next_)) next_->link_ = link_;
  link_ = nullptr;
  for (const Entry& entry : entries_) {
    const auto found = watched.find(identity(entry.storage));
    if (!--found->second.watches) unwatched.push_back(watched.extract(found));
  }
}

void Watch::add(const at::Tensor& t, bool is_input) {
  if (!t.defined() || t.is_inference()) return;
  const auto& counter = t.unsafeGetTensorImpl()->version_counter();
  const uint32_t version = counter.current_version();
  const auto& maker = t.is_view() ? t._base().grad_fn() : t.grad_fn();
  const std::lock_guard lock(list_mutex);
  Entry& entry = entries_.emplace_back(
      Entry{counter, t.storage().getWeakStorageImpl(), std::nullopt, version, version,
            maker ? int64_t(maker->sequence_nr()) : -1, is_input ? latest_block : -1});
  if (maker) entry.tensor.emplace(t.getIntrusivePtr());
  ++watched[identity(entry.storage)].watches;
  if (link_) return;
  if ((next_ = newest)) next_->link_ = &next_;
  *(link_ = &newest) = this;
}

void Watch::check(const torch::autograd::SavedVariable& kept) const {
  for (const Entry& entry : entries_) {
    const uint32_t version = entry.counter.current_version();
    if (version == entry.version) continue;
    std::unique_lock lock(list_mutex);
    const bool has_later_block = has_met_block_ && version != entry.version_at_block;
    const bool has_notes = link_ && watched[identity(entry.storage)].kept;
    lock.unlock();
    if (backwards && !(has_later_block || entry.earlier_block >= 0 || has_notes))
      continue;
    Overwrite overwrite{identity(entry.storage), std::nullopt,
                        entry.version,           entry.made,
                        has_later_block,         entry.earlier_block};
    if (auto alive = entry.storage.lock()) overwrite.memory.emplace(std::move(alive));
    python::judge(kept, overwrite);
  }
}

}  // namespace safe_ops::readers
