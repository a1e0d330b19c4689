// Hears every op on every thread, with its arguments, before it runs and when it ends.
// It is an observer of torch's, as the profiler is, so it needs no dispatch key and
// covers ops that are defined later.
#pragma once

#include "record.h"

namespace safe_ops::saved::listener {

// It listens while there is a guard or a record. These two need the lock.
void retain();
void release();

// A guard starts (+1) or stops (-1) on this thread.
void count_guard(int change, const Ledger& ledger);

// Starts watching a tensor that the running op has just saved.
void admit(const std::shared_ptr<Record>& record, const at::Tensor& t);

// For an op that no observer hears of, and that is about to write this.
void announce_and_bump(const at::Tensor& t);

// Whether the running op saves this blank, and then fills it.
bool will_fill(const at::Tensor& t);

// Whether a writable pointer is going to a kernel that writes only what its schema
// declares. If so, the storage's callback is set again when that op ends.
bool vouches_for(c10::StorageImpl* storage);

}  // namespace safe_ops::saved::listener
