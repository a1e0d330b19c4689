// Finds a backward that reads what has changed since its forward.
//
// A checkpoint, or any Function that recomputes, reads whatever it closes over as that
// is then, and no hook sees those tensors. So every write is noted. Once one could
// matter, an observer of torch's, as the profiler is, hears the ops that run in a
// Function's backward or in foreign unpack hooks, and checks their reads against these.
#pragma once

#include <ATen/record_function.h>

#include "region.h"

namespace torch::autograd {
struct Node;
}

namespace safe_ops::saved::stale_reads {

struct StaleRead {
  int64_t site = -1;
  bool is_parameter = false;
  bool is_certain = false;  // Otherwise it was refilled, perhaps with the same values.
  std::vector<int64_t> shape;
};

// A Function's backward that does forward work, or reads what it should not.
struct Rerun {
  int64_t moment = 0,
          next_node = 0;  // When its forward ended. The first may be unknown.
  int backward = -1;      // The call that it is part of.
  torch::autograd::Node* function = nullptr;
  std::optional<StaleRead> stale;
  std::optional<int64_t> redrawn;  // The first site that drew other random numbers.
};
// Runs Python, which raises if the backward must not go on.
void judge(const Rerun& rerun);

bool in_function_forward();
// False inside a recomputation whose forward began after this sequence number.
bool is_replayed(int64_t drawn);
void note_other_noise();
bool has_records();
// Whether a write now could be read by a later recomputation.
bool is_of_interest();

// These need the lock.
void count_record(int change);
void note_write(const at::Tensor& t, const Region& region, bool refills, int64_t site);
void note_reshape(const at::Tensor& t, int64_t site);
void note_rebinding(const at::Tensor& t, int64_t site);
void start_checking();

// The running node has asked for a tensor that was saved at this moment.
void note_unpack(int64_t saved_at);
// For a tensor whose values are known to be right. It is cloned if a noted write
// overlaps it, so that reading it does not count as a stale read.
at::Tensor clone_if_written(at::Tensor t);

// For a probe: runs the node that made this, as the engine would, without the engine.
void run_node(const at::Tensor& out);

// Around foreign unpack hooks, whose forward began at a node and ended at a moment.
void begin_unpacking(int64_t moment, int64_t first_node);
std::pair<std::optional<StaleRead>, std::optional<int64_t>> end_unpacking();

}  // namespace safe_ops::saved::stale_reads
