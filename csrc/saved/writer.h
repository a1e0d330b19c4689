// Who is writing, and when.
#pragma once

#include <atomic>
#include <cstdint>

namespace safe_ops::saved {

// A clock that orders saves and writes.
inline int64_t now() {
  static std::atomic<int64_t> ticks{0};
  return ++ticks;
}

// safe_ops/_saved/sites.py numbers the sites. -1 is an unknown one.
struct Writer {
  int64_t site = -1;
  bool bumps_first = false;   // It has moved the version counter, and has yet to write.
  bool is_capturing = false;  // It is being recorded into a CUDA graph, not run.
};

// This runs Python, so the lock must not be held.
Writer find_writer();

}  // namespace safe_ops::saved
