// Accounts for every move of a version counter. A move that no op explains follows a
// write that nothing saw.
#pragma once

#include <ATen/core/TensorBase.h>

#include <memory>
#include <unordered_map>

#include "../torch_assumptions.h"
#include "writer.h"

namespace safe_ops::saved {

// The op that moved a counter on from one version.
struct Bump {
  int64_t site = -1, tick = 0;
};

// All of it needs the lock.
class VersionLog : public std::enable_shared_from_this<VersionLog> {
 public:
  explicit VersionLog(const c10::VariableVersion& counter)
      : counter(counter), seen_(counter.current_version()) {
    all()[identity_of(counter)] = this;
  }
  ~VersionLog() { all().erase(identity_of(counter)); }

  static std::shared_ptr<VersionLog> find(const at::TensorBase& t) {
    const auto found =
        all().find(identity_of(t.unsafeGetTensorImpl()->version_counter()));
    return found == all().end() ? nullptr : found->second->shared_from_this();
  }
  static std::shared_ptr<VersionLog> of(const at::TensorBase& t) {
    const auto found = find(t);
    return found ? found
                 : std::make_shared<VersionLog>(
                       t.unsafeGetTensorImpl()->version_counter());
  }

  // How often it has moved with no op running. DDP and FSDP also move it back.
  int64_t gaps(bool excused = false) {
    const uint32_t version = counter.current_version();
    if (version == seen_) return gaps_;
    const int32_t moves = int32_t(version - seen_);
    if (!running_ && !excused && moves > expected_) ++gaps_;
    expected_ = std::max(expected_ - std::max(moves, 0), 0);
    seen_ = version;
    next_.reset();
    return gaps_;
  }

  std::shared_ptr<Bump> next_bump() {
    return next_ ? next_ : next_ = std::make_shared<Bump>();
  }
  bool is_awaited() const { return next_ != nullptr; }
  void blame(const Writer& writer) {
    if (next_) *next_ = {writer.site, now()};
  }

  // An op that may move it starts, and ends.
  void open(const Writer& writer) {
    if (!writer.bumps_first) gaps();
    blame(writer);
    opened_at = now();
    ++running_;
    gaps();
  }
  void close(int bumps_to_come) {
    gaps();
    --running_;
    expected_ = bumps_to_come;
  }

  const c10::VariableVersion counter;
  int64_t opened_at = 0;  // When the latest such op started.

 private:
  static std::unordered_map<const void*, VersionLog*>& all() {
    static auto& logs = *new std::unordered_map<const void*, VersionLog*>;
    return logs;
  }

  uint32_t seen_;
  int32_t expected_ = 0;
  int64_t running_ = 0, gaps_ = 0;
  std::shared_ptr<Bump> next_;
};

}  // namespace safe_ops::saved
