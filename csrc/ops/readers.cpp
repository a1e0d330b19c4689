#include "readers.h"

#include <pthread.h>

#include <mutex>
#include <unordered_map>

#include "python.h"

namespace safe_ops::readers {
namespace {

std::mutex& list_mutex = []() -> std::mutex& {
  pthread_atfork([] { list_mutex.lock(); }, [] { list_mutex.unlock(); },
                 [] { list_mutex.unlock(); });
  return *new std::mutex;
}();
Watch* unread = nullptr;
std::atomic<bool> is_any_kept{false};
// The latest reader on this thread, and the sequence number of the node after it.
thread_local std::pair<int, uint64_t> latest;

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

void note(int reader) {
  latest = {reader, at::sequence_number::peek()};
  const std::lock_guard lock(list_mutex);
  while (Watch* watch = unread) {
    watch->later_ = reader;
    for (auto& entry : watch->entries_)
      entry.version_at_reader = entry.counter.current_version();
    watch->unlink();
  }
}

void note_kept() { is_any_kept = true; }

void keep_while_watched(int64_t storage, std::shared_ptr<void> object) {
  const std::lock_guard lock(list_mutex);
  if (const auto found = watched.find(storage); found != watched.end())
    found->second.kept.swap(object);
}

void Watch::unlink() {
  if (!link_) return;
  if ((*link_ = next_)) next_->link_ = link_;
  link_ = nullptr;
}

Watch::~Watch() {
  if (entries_.empty()) return;
  c10::SmallVector<decltype(watched.extract(0)), 1> unwatched;
  const std::lock_guard lock(list_mutex);
  unlink();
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
  entries_.push_back({counter, t.storage().getWeakStorageImpl(), version, version,
                      maker ? int64_t(maker->sequence_nr()) : -1,
                      is_input ? latest.first : 0, latest.second});
  ++watched[identity(entries_.back().storage)].watches;
  if (link_ || later_) return;
  if ((next_ = unread)) next_->link_ = &next_;
  *(link_ = &unread) = this;
}

void Watch::check(const torch::autograd::Node& node,
                  const torch::autograd::SavedVariable& kept) const {
  for (const Entry& entry : entries_) {
    const uint32_t version = entry.counter.current_version();
    if (version == entry.version) continue;
    std::unique_lock lock(list_mutex);
    const int later = version == entry.version_at_reader ? 0 : later_;
    lock.unlock();
    const bool may_be_hooked = !node.pre_hooks().empty() || !node.post_hooks().empty();
    if (!(later || entry.earlier || may_be_hooked || is_any_kept)) continue;
    Overwrite overwrite{
        identity(entry.storage), std::nullopt,    version, entry.made, later,
        entry.earlier,           entry.earlier_at};
    if (auto alive = entry.storage.lock()) overwrite.memory.emplace(std::move(alive));
    python::judge(kept, may_be_hooked, overwrite);
  }
}

}  // namespace safe_ops::readers
