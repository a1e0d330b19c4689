// The backstop for writes that no schema declares: hearing of a writable pointer.
//
// From torch 2.13 a storage runs a callback before it hands one out. Before that, only
// the Python methods that do so can be heard.
#pragma once

#include <Python.h>
#include <c10/core/StorageImpl.h>

namespace safe_ops::saved::escapes {

// Otherwise a C++ extension's write goes unheard.
#ifdef SAFE_OPS_STORAGE_CALLBACK
constexpr bool kHearsEveryPointer = true;
#else
constexpr bool kHearsEveryPointer = false;
#endif

// Whether the next pointer would be heard of, and no earlier one is known.
bool can_be_seen(c10::StorageImpl* storage);

// Says whether the storage's callback is now ours.
bool arm(c10::StorageImpl* storage, bool was_armed);
void disarm(c10::StorageImpl* storage);

// Before torch 2.13: hears calls of a built-in method or function for good. Its subject
// is a tensor or a storage, or with `bumps` the tensors whose versions it moves.
void intercept(PyObject* callable, bool bumps);

}  // namespace safe_ops::saved::escapes
