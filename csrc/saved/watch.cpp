#include "watch.h"

#include <torch/csrc/autograd/graph_task.h>

#include <ranges>

#include "../torch_assumptions.h"
#include "contents.h"
#include "dropped.h"
#include "escapes.h"
#include "installed.h"
#include "lock.h"
#include "stale_reads.h"

namespace safe_ops::saved {
namespace {

auto& watches = *new std::unordered_map<c10::StorageImpl*, Watch*>;

// Looking at this many records or writes costs no more than one small op does.
constexpr size_t kFew = 32;

// From an offset at which a view of any type can start.
Span aligned(Span span) { return {span.begin / 16 * 16, span.end}; }

at::Tensor copy_of(const Region& region, const c10::StorageImpl* storage) {
  return region.view(twin_of(storage)).clone();
}

void charge(CopyLog& copies, int64_t site, int64_t bytes) {
  copies.by_site[site].count += 1;
  copies.by_site[site].bytes += bytes;
}

}  // namespace

Write::~Write() {  // A long chain must not be freed by recursion.
  while (next && next.use_count() == 1) next = std::shared_ptr(std::move(next->next));
}

// A storage can be resized, or freed and refilled, with no op and no writable pointer.
// It must allocate, though, and at that moment it still has its old size and memory.
struct Watch::Allocator final : c10::Allocator {
  c10::Allocator* inner = nullptr;
  Watch* watch = nullptr;

  // These are reused and never freed, since torch may lend one to another storage.
  static std::vector<Allocator*>& idle(c10::Allocator* inner) {
    static auto& pools = *new std::map<c10::Allocator*, std::vector<Allocator*>>;
    return pools[inner];
  }
  static Allocator* around(c10::Allocator* inner, Watch* watch) {
    auto& pool = idle(inner);
    if (pool.empty()) pool.push_back(new Allocator);
    Allocator* allocator = pool.back();
    pool.pop_back();
    allocator->inner = inner;
    allocator->watch = watch;
    return allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    c10::StorageImpl* armed = nullptr;
    {
      const Lock lock;
      if (watch) watch->shared_from_this()->let_go_if_freed();
      if (watch && watch->is_armed_) armed = watch->storage();
    }
    // From torch 2.16, new memory clears the storage's callback, so later writes would
    // go unheard.
    if (armed) before_escape(armed);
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

bool Watch::can_watch(const c10::Storage& storage) {
  if (!is_private(storage)) return false;
  const Lock lock;
  const auto found = watches.find(storage.unsafeGetStorageImpl());
  return (found != watches.end() && found->second->is_armed_) ||
         contents::are_known(storage.unsafeGetStorageImpl()) ||
         escapes::can_be_seen(storage.unsafeGetStorageImpl());
}

std::shared_ptr<Watch> Watch::find(c10::StorageImpl* storage) {
  const auto found = watches.find(storage);
  return found == watches.end() ? nullptr : found->second->shared_from_this();
}

Watch::Watch(const c10::weak_intrusive_ptr<c10::StorageImpl>& weak) : storage_(weak) {
  watches[storage()] = this;
}

Watch::~Watch() { watches.erase(storage()); }

void Watch::add(Record& record) {
  auto found = find(record.storage_._unsafe_get_target());
  record.watch_ = found ? std::move(found) : std::make_shared<Watch>(record.storage_);
  Watch& watch = *record.watch_;
  record.since_ = watch.tail_;
  watch.saved_at_ = now();
  watch.is_careful_ |= record.copies_->is_careful;
  if (record.purpose_ == Purpose::kTrackWrites) return;
  c10::StorageImpl* storage = watch.storage();
  if (watch.records_.empty()) {
    watch.allocator_ = Allocator::around(storage->allocator(), &watch);
    if (installed::allocator) storage->set_allocator(watch.allocator_);
  }
  record.slot_ = int64_t(watch.records_.size());
  watch.records_.push_back(&record);
  watch.nbytes_ = storage->nbytes();
  watch.extent_ = watch.extent_.with(record.region.span);
  watch.saved_bytes_ += record.region.bytes;
  watch.patched_bytes_ = 0;
  watch.is_sealed_ = false;
  watch.arm();
}

void Watch::drop(Record& record) {
  records_.back()->slot_ = record.slot_;
  records_[record.slot_] = records_.back();
  records_.pop_back();
  record.slot_ = -1;
  saved_bytes_ -= record.region.bytes;
  if (!records_.empty()) return;
  disarm();
  if (storage()->allocator() == allocator_) storage()->set_allocator(allocator_->inner);
  allocator_->watch = nullptr;
  Allocator::idle(allocator_->inner).push_back(allocator_);
  extent_ = reach_ = {};
  image_ = {};
  kept_ = {};
}

std::shared_ptr<Record> Watch::take_back(const at::Tensor& t) {
  for (Record* record : records_ | std::views::reverse | std::views::take(kFew)) {
    if (record->tensor_ != t.unsafeGetTensorImpl() ||
        record->next_node_ != at::sequence_number::peek())
      continue;
    drop(*record);
    record->since_.reset();
    return record->weak_from_this().lock();
  }
  return nullptr;
}

void Watch::before_move(const at::Tensor& t) {
  for (Record* record : records_)
    if (record->tensor_ == t.unsafeGetTensorImpl())
      record->moved_.emplace(t.getIntrusivePtr());
}

void Watch::arm() {
  if (!records_.empty() && !is_sealed_)
    is_armed_ = escapes::arm(storage(), is_armed_ || contents::are_known(storage()));
}

void Watch::disarm() {
  if (std::exchange(is_armed_, false) && !contents::are_known(storage()))
    escapes::disarm(storage());
}

void Watch::copy_sources() {
  const Unobserved unobserved;
  for (Record* record : std::vector(records_)) {
    if (record->purpose_ != Purpose::kSource || record->loss() != Loss::kNone) continue;
    const at::Tensor patched = rebuild(*record);
    if (record->slot_ < 0) continue;
    record->copy_ =
        Kept(patched.defined() ? patched : copy_of(record->region, storage()));
    drop(*record);
  }
}

void Watch::let_go_if_freed() {
  while (!records_.empty() && storage()->nbytes() < nbytes_) {
    Record& record = *records_.back();
    if (has_patches_for(record)) record.loss_ = Loss::kNoCopy;
    drop(record);
  }
}

// Code that asks for a pointer often only reads. If what is rebuilt from a source is
// not many times larger than the source, a copy beside it could take the peak above
// stock's. So that is kept as stock keeps it.
void Watch::keep_instead_of_copying(c10::StorageImpl* storage) {
  std::vector<std::shared_ptr<Dropped>> dependents;
  {
    const Lock lock;
    const auto watch = find(storage);
    if (!watch) return;
    for (const Record* record : watch->records_)
      for (const auto& weak : record->dependents)
        if (auto dropped = weak.lock()) dependents.push_back(std::move(dropped));
  }
  Dropped::keep_if_within(dependents, 3 * int64_t(storage->nbytes()));
}

void Watch::before_escape(c10::StorageImpl* storage) {
  {
    const Lock lock;
    contents::forget(storage);
    if (!find(storage)) return;
  }
  const Writer writer = find_writer();
  if (!writer.is_capturing) keep_instead_of_copying(storage);
  const Lock lock;
  const auto watch = find(storage);
  if (!watch) return;
  watch->before_write(Region(Span{0, int64_t(storage->nbytes())}), writer, false);
  watch->disarm();
}

std::shared_ptr<Write> Watch::before_write(const Region& region, const Writer& writer,
                                           bool is_declared) {
  let_go_if_freed();
  if (!region.bytes) return nullptr;
  const auto last = last_.lock();
  if (last && last->tick > saved_at_ && last->changes && last->region.covers(region) &&
      last->is_declared >= is_declared)
    return nullptr;

  const auto write = std::exchange(tail_, std::make_shared<Write>());
  write->tick = now();
  write->site = writer.site;
  write->region = region;
  write->is_declared = is_declared;
  write->next = tail_;
  last_ = write;
  overwrites += records_.empty() || region.span.meets(extent_);
  if (is_sealed_ || records_.empty() || !region.span.meets(extent_)) return write;
  const Culprit culprit{writer.site, write->tick, is_declared};
  try {
    if (writer.is_capturing) {
      // Nothing runs during a capture. A kernel that only asks for a pointer may well
      // just read it, and if it writes, that is unseen as in stock.
      if (is_declared) lose(region, Loss::kCaptured, culprit);
    } else {
      set_aside(*write, writer);
    }
  } catch (
      const std::exception&) {  // Out of memory. An observer cannot stop the write.
    lose(region, Loss::kNoCopy, culprit);
  }
  return write;
}

std::vector<Record*> Watch::hit_by(const Region& region) const {
  std::vector<Record*> hits;
  for (Record* record : records_)
    if (record->region.may_overlap(region)) hits.push_back(record);
  return hits;
}

void Watch::lose(const Region& region, Loss loss, const Culprit& culprit) {
  for (Record* record : hit_by(region)) {
    record->loss_ = loss;
    record->culprit_ = culprit;
    drop(*record);
  }
}

// Keeps whichever is much smaller: the bytes about to be lost, or the records that are
// hit. Patches are undone on an image of the extent, so that must not be mostly gaps.
void Watch::set_aside(Write& write, const Writer& writer) {
  const Unobserved unobserved;
  const bool many = records_.size() > kFew;
  const auto is_small_beside = [&](int64_t bytes, Span span) {
    return 2 * write.region.bytes <= std::min(bytes, span.size()) &&
           extent_.with(write.region.span).size() <= (many ? 16 : 2) * saved_bytes_;
  };
  // Looking at each of many records on every small write would take quadratic time.
  if (many && is_small_beside(saved_bytes_, extent_)) return patch(write);

  std::vector<Record*> hits;
  Span span;
  int64_t bytes = 0;
  bool has_patches = false;
  const int backward = torch::autograd::get_current_graph_task_id();
  for (Record* record : hit_by(write.region)) {
    if (backward >= 0 && record->spent_in_ == backward) {
      record->is_forsaken_ = true;
      drop(*record);
      continue;
    }
    hits.push_back(record);
    span = span.with(record->region.span);
    bytes += record->region.bytes;
    has_patches |= has_patches_for(*record);
  }
  if (hits.empty()) return;
  stale_reads::start_checking();
  if (!has_patches && !is_small_beside(bytes, span))
    return copy_whole(hits, write, writer);
  for (Record* record : hits) record->is_unexplained(writer.bumps_first);
  patch(write);
}

void Watch::copy_whole(const std::vector<Record*>& hits, const Write& write,
                       const Writer& writer) {
  Span span;
  int64_t bytes = 0;
  for (const Record* record : hits) {
    span = span.with(record->region.span);
    bytes += record->region.bytes;
  }
  // Records that overlap, such as a weight and its transpose, share one copy.
  Kept shared;
  if (span = aligned(span); span.size() < bytes) {
    shared = Kept(copy_of(Region(span), storage()));
    charge(*hits[0]->copies_, write.site, span.size());
  }
  for (Record* record : hits) {
    if (record->is_unexplained(writer.bumps_first)) {
      record->loss_ = Loss::kUnexplained;
    } else if (shared) {
      record->copy_ = shared.part(record->region, span.begin);
    } else {
      record->copy_ = Kept(copy_of(record->region, storage()));
      charge(*record->copies_, write.site, record->region.bytes);
    }
    drop(*record);
    if (!write.is_declared || record->copies_->is_careful) continue;
    // The record now has a full copy, so stop tracking writes to it.
    record->culprit_ = {write.site, write.tick, true};
    record->since_.reset();
    record->watch_.reset();
  }
}

void Watch::patch(Write& write) {
  stale_reads::start_checking();
  patched_bytes_ += write.region.bytes;
  const bool seals = patched_bytes_ > extent_.size() || !write.is_declared;
  write.patched = seals ? Region(extent_) : write.region;
  write.patch = Kept(copy_of(write.patched, storage()));
  is_sealed_ = seals;
  charge(*records_.back()->copies_, write.site, write.patched.bytes);
  patched_at_ = write.tick;
  reach_ = reach_.with(write.patched.span);
  kept_ = c10::Storage(storage_.lock());
}

// The writes after the record's save that have a patch, oldest first, up to this tick.
std::vector<const Write*> Watch::patches_since(const Record& record,
                                               int64_t end) const {
  std::vector<const Write*> patches;
  for (const Write* w = record.since_.get(); w->next && w->tick < end;
       w = w->next.get())
    if (w->patch) patches.push_back(w);
  return patches;
}

void Watch::take_image(Span span) {
  image_ = Kept(copy_of(Region(span), storage()));
  image_span_ = span;
  image_at_ = now();
}

// Takes the image back to before these writes, and hands it over.
at::Tensor Watch::undo(const std::vector<const Write*>& patches) {
  const at::Tensor bytes = std::exchange(image_, {}).for_this_stream();
  for (const Write* w : patches | std::views::reverse) {
    w->patched.view(bytes.storage(), image_span_.begin)
        .copy_(w->patch.for_this_stream());
    image_at_ = w->tick;
  }
  return bytes;
}

// Backward asks for the latest record first. So one image of the storage is taken
// further and further back, and each patch is undone once.
at::Tensor Watch::rebuild(const Record& record) {
  const auto self = shared_from_this();
  let_go_if_freed();
  if (record.slot_ < 0 || !has_patches_for(record) || !record.region.bytes) return {};
  const Unobserved unobserved;
  const Span span = aligned(extent_.with(reach_));
  const bool reuses = image_ && image_at_ > record.saved_at && image_span_.holds(span);
  const auto patches = patches_since(record, reuses ? image_at_ : INT64_MAX);
  // With few patches, starting afresh for the next record is cheaper than an image.
  const bool is_one_off = !reuses && patches.size() <= kFew;
  const auto touches = [&](auto* w) { return w->patched.may_overlap(record.region); };
  if (is_one_off && std::ranges::none_of(patches, touches)) return {};
  if (!reuses) take_image(span);
  const at::Tensor bytes = undo(patches);
  const at::Tensor values = record.region.view(bytes.storage(), image_span_.begin);
  if (is_one_off) return values;
  const at::Tensor copy = values.clone();
  image_ = Kept(bytes);
  return copy;
}

}  // namespace safe_ops::saved
