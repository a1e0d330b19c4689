// Hears every op that writes an argument, on every thread, just before its kernel runs.
#pragma once

#include <c10/util/FunctionRef.h>

#include <map>

#include "record.h"

namespace safe_ops::saved::listener {

// Puts the listener on every such op, and on those that are defined later, for good.
void install();
// Puts it on the ops that another thread has defined since.
void catch_up();
// Hears `tensor.data = other`, for good.
void hear_rebinding();

// Also puts it on the pointwise ops and on those named, to record their recipes.
void hear_cheap_ops(const std::map<std::string, std::string>& replays);
// Whether this thread is inside an op that is being listened to.
bool is_inside_an_op();

// It passes each op on unless there is a record. These need the lock.
void retain(bool is_careful);
void release();

// The same for a write that no dispatcher sees, which must also move the version.
void around_write(const at::Tensor& t, c10::function_ref<void()> write);

// Whether a writable pointer is going to a kernel that writes only what its schema
// declares. If so, the storage's callback is set again when that op ends.
bool vouches_for(c10::StorageImpl* storage);

}  // namespace safe_ops::saved::listener
