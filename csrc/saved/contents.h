// What each storage holds while recompute() records, and the recipe that made it.
//
// A recipe keeps no memory alive. A storage's contents end at the first write to it, or
// when a writable pointer to it is handed out.
#pragma once

#include <c10/core/Stream.h>

#include "checksum.h"
#include "record.h"
#include "replay.h"
#include "settings.h"

namespace safe_ops::saved {

// Limits in safe_ops/_saved/cheap_ops.py, which gives the values and the reasons.
struct Limits {
  int64_t most_moved, most_steps, most_depth, most_parts, small;
};
inline Limits limits;

struct Contents;

struct Operand {
  std::shared_ptr<Contents> contents;
  Region region;
  // A weight, say, can be written through an older pointer, or through the file that it
  // is mapped from, and nothing hears of that.
  Checksum checksum;
};

struct Recipe {
  Replay replay;
  std::vector<Operand> operands;
  Region result;
  std::optional<c10::Stream> stream;
  int64_t moved = 0;  // The bytes that a replay reads and writes.
  bool is_copy = false;
  Settings settings;
};

// All of it needs the lock.
struct Contents : std::enable_shared_from_this<Contents> {
  explicit Contents(const at::Tensor& t);
  // Null once the storage has died, or holds something else.
  c10::Storage storage() const;

  const c10::weak_intrusive_ptr<c10::StorageImpl> weak;
  const c10::VariableVersion counter;
  const int64_t bytes;
  uint32_t version = counter.current_version();  // It shows a C++ Function's write.
  bool is_current = true;
  bool is_kept = false;   // By a saved tensor, or by the model.
  bool is_saved = false;  // By a saved tensor.
  // No parameter, and not seen being made. It may be a staging buffer that is refilled
  // through an older pointer, so nothing is rebuilt from it unless it is saved anyway.
  bool is_foreign = false;
  bool is_exposed = false;  // It had another holder, or a past, when it was first seen.
  bool is_planned = false;  // A dropped tensor relies on its recipe.
  int depth = 0;
  std::unique_ptr<const Recipe> recipe;

  std::weak_ptr<Record> held;  // Keeps it for the dropped tensors that start from it.
  c10::Storage rebuilt;
  int64_t savers = 0;    // The dropped tensors that are part of it,
  int64_t unpacked = 0;  // and how many of those this backward has had.
  int backward = -1;
};

namespace contents {

void start();
void stop();
bool is_in_block();  // In the forward, with or without a gradient to record.
bool is_recording();
void record(at::TensorList inputs, c10::function_ref<Made(bool)> run);
std::optional<c10::Stream> stream_of(const at::Tensor& t);

// These need the lock.
std::shared_ptr<Contents> of(
    const at::Tensor& t);  // Null if its writes could go unheard.
bool are_known(c10::StorageImpl* storage);
void forget(c10::StorageImpl* storage);

}  // namespace contents
}  // namespace safe_ops::saved
