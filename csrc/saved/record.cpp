#include "record.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "../torch_assumptions.h"
#include "listener.h"
#include "lock.h"
#include "stale_reads.h"
#include "watch.h"

namespace safe_ops::saved {

bool Record::can_watch(const at::Tensor& t) {
  return is_ordinary(t) && !t.is_inference() && Watch::can_watch(t.storage());
}

Record::Record(const at::Tensor& t, std::shared_ptr<CopyLog> copies, Purpose purpose)
    : region(storage_of(t) ? Region::of(t) : Region()),
      requires_grad(t.requires_grad()),
      purpose_(purpose),
      tensor_(t.unsafeGetTensorImpl()),
      copies_(std::move(copies)),
      storage_(t.unsafeGetTensorImpl()->unsafe_storage().getWeakStorageImpl()) {
  const at::TensorBase& base = t.is_view() ? t._base() : t;
  if (const auto& node = base.grad_fn()) {
    producer = int64_t(node->sequence_nr());
    is_leaf = false;
  }
  is_parameter = is_leaf && base.requires_grad();
  if (purpose == Purpose::kKeep || purpose == Purpose::kSource) kept_ = t.storage();
  const Lock lock;
  versions_ = VersionLog::of(t);
  gaps_ = versions_->gaps();
  bump_ = versions_->next_bump();
  version_ = versions_->counter.current_version();
  listener::retain(copies_->is_careful);
  if (purpose != Purpose::kSource) stale_reads::count_record(+1);
}

Record::~Record() {
  const Lock lock;
  if (slot_ >= 0) watch_->drop(*this);
  since_.reset();
  watch_.reset();
  versions_.reset();
  if (purpose_ != Purpose::kSource) stale_reads::count_record(-1);
  listener::release();
}

void Record::start_watching() {
  const Lock lock;
  if (!storage_.expired()) Watch::add(*this);
}

void Record::keep_alive() { kept_ = c10::Storage(storage_.lock()); }

bool Record::has_lost_its_memory() const {
  return moved_ && kept_ && int64_t(kept_.nbytes()) < region.span.end;
}

at::Tensor Record::live() const {
  if (has_lost_its_memory()) {
    const at::Tensor moved(moved_->lock());
    return moved.defined() ? moved.tensor_data() : moved;
  }
  c10::Storage storage = kept_ ? kept_ : c10::Storage(storage_.lock());
  if (!storage) return {};
  std::optional<c10::InferenceMode> normal;
  if (c10::InferenceMode::is_enabled()) normal.emplace(false);
  at::Tensor t = region.view(std::move(storage), 0, true);
  t.unsafeGetTensorImpl()->set_version_counter(versions_->counter);
  return t;
}

at::Tensor Record::untouched() {
  const Lock lock;
  stale_reads::note_unpack(saved_at);
  if (is_unread) return live();
  if (copy_ || loss() != Loss::kNone || (slot_ >= 0 && watch_->has_patches_for(*this)))
    return {};
  // Many backward kernels ask for a writable pointer only to read, and some reuse the
  // memory. After the last use of a saved tensor, neither need cost a copy.
  if (!torch::autograd::get_current_graph_task_keep_graph())
    spent_in_ = torch::autograd::get_current_graph_task_id();
  return stale_reads::clone_if_written(live());
}

at::Tensor Record::copy() {
  const Lock lock;
  if (purpose_ != Purpose::kSource) stale_reads::note_unpack(saved_at);
  if (copy_) return copy_.for_this_stream();
  return slot_ >= 0 ? watch_->rebuild(*this) : at::Tensor();
}

bool Record::is_unexplained(bool excused) {
  return versions_->gaps(excused) != gaps_ && version_moved();
}

int64_t Record::last_write() {
  const Lock lock;
  return is_unexplained() ? 0 : versions_->opened_at;
}

Loss Record::loss() {
  const Lock lock;
  if (is_unread || copy_ || loss_ != Loss::kNone) return loss_;
  if (has_lost_its_memory() && moved_->expired()) return Loss::kNoCopy;
  if (is_forsaken_) {  // It may be unpacked again, by the same node or by a second try.
    const bool is_same = spent_in_ == torch::autograd::get_current_graph_task_id();
    return is_same && !version_moved() ? Loss::kNone : Loss::kNoCopy;
  }
  // With no watch, as after its storage was freed and refilled, stock's rule holds.
  const bool is_lost = slot_ >= 0 ? is_unexplained() : version_moved();
  return is_lost ? Loss::kUnexplained : Loss::kNone;
}

Culprit Record::culprit() const {
  const Lock lock;
  Culprit found = culprit_;
  int64_t steps = 0;
  for (const Write* w = since_.get(); w && w->next && !found.is_declared;
       w = w->next.get()) {
    // protect() asks about every cure, and for it a write to the same storage will do.
    if (++steps > 64 && !copies_->is_careful && !found.tick)
      return {w->site, now(), true};
    // Memory may be handed out only to be read, so a write is a better suspect.
    if (w->changes && w->region.may_overlap(region) && (w->is_declared || !found.tick))
      found = {w->site, w->tick, w->is_declared};
  }
  const bool bumped = version_moved() && bump_->tick;
  if (bumped && (!found.is_declared || bump_->tick < found.tick))
    return {bump_->site, std::max(bump_->tick, found.tick),
            found.is_declared || !found.tick};
  return found;
}

}  // namespace safe_ops::saved
