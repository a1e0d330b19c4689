// A saved tensor that recompute() has let go of, and rebuilds in backward.
#pragma once

#include "contents.h"
#include "version_check.h"

namespace safe_ops::saved {

struct Forward;

// The bytes that this thread has dropped so far, less their sources, and has kept.
inline thread_local std::pair<int64_t, int64_t> tally;

class Dropped {
 public:
  // Null if it must be kept, which later tensors may then count on.
  static std::shared_ptr<Dropped> attempt(const at::Tensor& t);
  // For a tensor that stock does not save, and that may be overwritten. If it cannot be
  // rebuilt, it is its own source. Null if its writes could go unheard.
  static std::shared_ptr<Dropped> hold(const at::Tensor& t);
  // Rebuilds these now and lets their sources go, if they fit in these bytes.
  static void keep_if_within(std::vector<std::shared_ptr<Dropped>> all, int64_t bytes);
  ~Dropped();

  // This runs ops, and needs neither the lock nor the GIL.
  at::Tensor unpack();
  // The same, in memory that the caller may overwrite. After the last use, that is the
  // tensor's own if nothing else can see it.
  at::Tensor take(bool is_last);
  // Keeps stock's check. A reader that has none of its own may be relying on it.
  void check() const;
  // One of our in-place ops is about to overwrite it, and may.
  void allow_overwrite();
  // The identity and the size of each storage that it keeps.
  std::vector<std::pair<int64_t, int64_t>> storages() const;

 private:
  static std::shared_ptr<Dropped> make(const at::Tensor& t, bool is_held);
  c10::Storage give_up_source();

  Dropped(std::shared_ptr<Contents> contents, const at::Tensor& t)
      : contents_(std::move(contents)), region_(Region::of(t)), check_(t) {}

  std::shared_ptr<Contents> contents_;
  const Region region_;
  const VersionCheck check_;
  Checksum checksum_;  // If it is its own source, or a write could go unheard.
  std::shared_ptr<Forward> forward_;
  bool may_be_overwritten_ = false;
  // Its rebuilt values, once they are kept for good. Nothing writes them.
  c10::Storage own_;
  std::vector<std::shared_ptr<Record>> sources_;
  int unpacked_in_ = -1;
};

}  // namespace safe_ops::saved
