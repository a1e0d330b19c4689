// Copying from a watched storage, unseen by the program that is writing it.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/Event.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "region.h"

namespace safe_ops::saved {

// This runs inside some other op, whose modes, transforms and observers are not ours.
class Unobserved {
 public:
  Unobserved() { ++depth_; }
  ~Unobserved() { --depth_; }
  static bool is_active() { return depth_ > 0; }

 private:
  static inline thread_local int depth_ = 0;
  at::DisableRecordFunctionGuard unrecorded_;
  c10::InferenceMode normal_{false};
  c10::AutoGradMode no_grad_{false};
  c10::impl::ForceDispatchKeyGuard bare_{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

// A second storage over the same memory, which has no callback to trip.
inline c10::Storage twin_of(const c10::StorageImpl* storage) {
  return {c10::Storage::use_byte_size_t{}, storage->nbytes(),
          c10::DataPtr(const_cast<void*>(storage->data()), storage->device())};
}

// Values that were set aside on the writer's stream, ahead of its write.
class Kept {
 public:
  Kept() = default;
  explicit Kept(at::Tensor values) : values_(std::move(values)) {
    if (values_.is_cpu()) return;
    made_ = std::make_shared<c10::Event>(values_.device().type());
    made_->record(c10::impl::VirtualGuardImpl(values_.device().type())
                      .getStream(values_.device()));
  }
  explicit operator bool() const { return values_.defined(); }

  // A region of these, if they are the bytes of a storage from `base` on.
  Kept part(const Region& region, int64_t base) const {
    Kept kept = *this;
    kept.values_ = region.view(values_.storage(), base);
    return kept;
  }

  // Backward may run on another stream.
  const at::Tensor& for_this_stream() const {
    if (!made_) return values_;
    const c10::impl::VirtualGuardImpl device(values_.device().type());
    const c10::Stream stream = device.getStream(values_.device());
    made_->block(stream);
    device.recordDataPtrOnStream(values_.storage().data_ptr(), stream);
    return values_;
  }

 private:
  at::Tensor values_;
  std::shared_ptr<c10::Event> made_;
};

// Entries about storages or tensors, which are dropped some time after those die. The
// weak reference stops another from taking the address meanwhile.
template <class Key, class Value>
class WeakMap {
 public:
  Value* find(Key* key) {
    const auto found = entries_.find(key);
    return found == entries_.end() ? nullptr : &found->second.second;
  }
  Value& operator[](Key* key) {
    if (Value* found = find(key)) return *found;
    if (entries_.size() >= sweep_at_) {
      std::erase_if(entries_, [](auto& entry) { return entry.second.first.expired(); });
      sweep_at_ = 2 * entries_.size() + 64;
    }
    c10::raw::weak_intrusive_ptr::incref(key);
    return entries_.try_emplace(key, Weak::reclaim(key), Value{}).first->second.second;
  }
  std::vector<Key*> keys() const {
    std::vector<Key*> all;
    for (const auto& entry : entries_) all.push_back(entry.first);
    return all;
  }
  void erase(Key* key) { entries_.erase(key); }
  void clear() {
    if (!entries_.empty()) entries_ = {};
  }

 private:
  using Weak = c10::weak_intrusive_ptr<Key>;
  std::unordered_map<Key*, std::pair<Weak, Value>> entries_;
  size_t sweep_at_ = 64;
};

}  // namespace safe_ops::saved
