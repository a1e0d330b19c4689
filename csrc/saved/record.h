// One saved tensor.
#pragma once

#include <ATen/SequenceNumber.h>

#include <map>

#include "memory.h"
#include "version_log.h"

namespace safe_ops::saved {

class Dropped;
class Watch;
struct Write;

// What one guard has copied, by the writer's site.
struct CopyLog {
  struct Total {
    int64_t count = 0, bytes = 0;
  };
  std::map<int64_t, Total> by_site;
  // Whether to find out which writes change no value. On a GPU that is a stall.
  bool is_careful = false;
};

enum class Purpose {
  kKeep,         // It keeps the storage alive, and its values from being lost.
  kObserve,      // Other hooks keep the values, so it lets the storage die.
  kTrackWrites,  // A copy has been made elsewhere, and it only learns who writes.
  kSource,  // As kKeep, for recompute(). No guard is to judge a backward for its sake.
};

// Why the saved values can no longer be had.
enum class Loss { kNone, kUnexplained, kCaptured, kNoCopy };

// The first write after a save.
struct Culprit {
  int64_t site = -1, tick = 0;
  bool is_declared =
      false;  // Otherwise memory was handed out there, to be written or not.
};

class Record : public std::enable_shared_from_this<Record> {
 public:
  // Whether this tensor's storage can be watched. Any versioned one can be witnessed.
  static bool can_watch(const at::Tensor& t);

  Record(const at::Tensor& t, std::shared_ptr<CopyLog> copies, Purpose purpose);
  ~Record();
  Record(const Record&) = delete;
  void start_watching();
  void keep_alive();

  // The saved region as it is now. Undefined once its storage is gone. If the tensor
  // has moved and its old memory was freed, this is the tensor, as it is for stock.
  at::Tensor live() const;
  // The same if that is sure to hold the saved values, and else undefined.
  at::Tensor untouched();
  // The saved values, not expanded. Undefined where no write has reached them.
  at::Tensor copy();
  Loss loss();
  Culprit culprit() const;
  bool version_moved() const {
    return versions_->counter.current_version() != version_;
  }
  // The tick of the last op that moved its version, or 0 if something else may have.
  int64_t last_write();
  int64_t storage_id() const { return int64_t(storage_._unsafe_get_target()); }

  const Region region;
  const int64_t saved_at = now();
  const bool requires_grad;
  bool is_leaf = true;  // Or a view of one.
  bool is_parameter = false;
  int64_t producer = -1;   // The sequence number of its grad_fn.
  bool is_unread = false;  // Its backward never reads it, so it may change.
  std::vector<std::weak_ptr<Dropped>> dependents;  // Of a source. These need the lock.

 private:
  friend class Watch;
  bool has_lost_its_memory() const;
  bool is_unexplained(bool excused = false);

  const Purpose purpose_;
  const void* const tensor_;  // With next_node_, this tells which op has saved it.
  const uint64_t next_node_ = at::sequence_number::peek();
  const std::shared_ptr<CopyLog> copies_;
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  c10::Storage kept_;
  std::shared_ptr<VersionLog> versions_;
  std::shared_ptr<Bump> bump_;
  uint32_t version_ = 0;
  int64_t gaps_ = 0;

  std::shared_ptr<Watch> watch_;
  std::shared_ptr<Write> since_;  // The first of the writes that follow the save.
  int64_t slot_ = -1;         // Its place in the watch, while it relies on the storage.
  int spent_in_ = -1;         // The backward that has unpacked it for the last time.
  bool is_forsaken_ = false;  // That backward then wrote, so no copy was made.
  // The saved tensor itself, once `.data = ...` has given it other memory.
  std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>>
      moved_;
  Kept copy_;
  Loss loss_ = Loss::kNone;
  Culprit culprit_;
};

}  // namespace safe_ops::saved
