// Finds a backward that reads what has changed since its forward.
//
// A checkpoint, or any Function that recomputes, reads whatever it closes over as that
// is then. No hook sees those tensors. So once there is such a forward, every write is
// noted, and every op that its backward runs is compared with the notes.
#pragma once

#include <ATen/record_function.h>

#include "region.h"

namespace safe_ops::saved::history {

struct StaleRead {
  int64_t site = -1;
  bool is_parameter = false;
  bool is_certain = false;  // Otherwise it was refilled, perhaps with the same values.
  std::vector<int64_t> shape;
};

// A Function's backward that does forward work, or reads what it should not.
struct Rerun {
  int64_t moment = 0, next_node = 0;  // When its forward ended.
  int backward = -1;                  // The call that it is part of.
  std::optional<StaleRead> stale;
};
// Runs Python, which raises if the backward must not go on.
void judge(const Rerun& rerun);

void keep();  // Start taking notes.
bool is_kept();
void forget();

void note_function(const at::RecordFunction& forward);
// These two need the lock.
void note_write(const at::Tensor& t, const Region& region, bool refills, int64_t site);
void note_reshape(const at::Tensor& t, int64_t site);

// Whether this thread's reads are being compared with the notes.
bool is_checking();
void note_read(const at::Tensor& t, bool is_view);
// A tensor that is known to be right: itself, or a copy if the notes would accuse it.
at::Tensor unmistakable(at::Tensor t);

// Around foreign unpack hooks, whose forward ended at this moment.
void begin_unpacking(int64_t moment);
std::optional<StaleRead> end_unpacking();

}  // namespace safe_ops::saved::history
