// The write barrier: a saved tensor is copied just before its storage is first written.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <atomic>
#include <map>
#include <memory>

namespace safe_ops::guard {

// Who asks for a writable pointer. safe_ops/_saved/sites.py numbers the sites.
struct Writer {
  int64_t site = -1;
  bool is_batch_norm = false;  // It may be updating the statistics that it just saved.
  bool bumps_first = false;    // It moves the version counter before it writes.
  bool is_capturing = false;   // It is being recorded into a CUDA graph, not run.
};
// Only a caller that has seen a version move needs bumps_first, which is slow to find.
extern Writer (*find_writer)(bool version_moved);

// What one guard has copied.
struct Ledger {
  struct Total {
    int64_t count = 0, bytes = 0;
  };
  std::map<int64_t, Total> by_site;
  // The guard holds a parameter that the barrier cannot watch.
  std::atomic<bool> has_blind_spot{false};

  std::map<int64_t, Total> totals() const;
};

// A clock that orders saves and copies.
int64_t now();

enum class State {
  kWatched,      // The storage still holds what was saved.
  kCopied,       // The copy does.
  kUnwatched,    // Backward has read it, or its owner freed it to refill it, as FSDP
                 // does.
  kUnexplained,  // The version had moved before any write reached the barrier.
  kCaptured,     // The write was captured, so no copy could be made.
};

// One saved tensor, with its own sizes and strides.
class Saved {
 public:
  static bool can_watch(const at::Tensor& t);

  // Null if another owner holds the storage's materializer. Without keep_alive the
  // record only observes, and some other hook keeps the values.
  static std::shared_ptr<Saved> watch(const at::Tensor& t,
                                      std::shared_ptr<Ledger> ledger, bool keep_alive);
  ~Saved() { unwatch(); }
  void unwatch();

  // The saved region as it is now. Undefined once its storage is gone.
  at::Tensor live() const;
  // The values that were saved, ready for the current stream. Undefined if not copied.
  at::Tensor copy() const;
  bool version_moved() const { return counter_.current_version() != version_; }
  // The version moved, and not just through ops that wrote nothing.
  bool version_unexplained() const {
    return counter_.current_version() - version_ > announced_;
  }
  // Whether this or any other tensor may have been overwritten since the save.
  bool may_follow_a_copy() const;
  int64_t storage_id() const { return int64_t(storage_._unsafe_get_target()); }

  at::DimVector sizes, strides;
  std::atomic<State> state{State::kWatched};
  bool is_parameter = false, requires_grad = false;
  int64_t producer = -1;   // The sequence number of its grad_fn.
  uint64_t next_node = 0;  // That of the first node made after the save.
  int64_t saved_at = 0, copied_at = 0, site = -1;

 private:
  friend struct Barrier;
  explicit Saved(const at::Tensor& t);

  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  c10::Storage kept_;
  int64_t offset_;
  caffe2::TypeMeta type_;
  c10::VariableVersion counter_;
  uint32_t version_;
  std::atomic<uint32_t> announced_{0};
  size_t slot_ = 0;
  std::shared_ptr<Ledger> ledger_;
  at::Tensor copy_;
  std::shared_ptr<c10::Event> copied_;
};

// An op can move a version and write nothing: unsqueeze_, or any op on an empty slice.
// This lets the barrier tell such a bump from one that follows an unseen write.
void listen_to_inplace_ops();

}  // namespace safe_ops::guard
