// The one lock of this layer.
#pragma once

#include <Python.h>

#include <mutex>

namespace safe_ops::saved {

// Freeing a tensor can take the GIL, so whoever holds this lock may need it. Nobody may
// therefore wait for this lock with the GIL held.
class Lock {
 public:
  Lock() { take(); }
  ~Lock() { give_back(); }
  Lock(const Lock&) = delete;

  static bool holds_gil() { return Py_IsInitialized() && PyGILState_Check(); }

  static void take() {
    if (mutex_->try_lock()) return;
    PyThreadState* state = holds_gil() ? PyEval_SaveThread() : nullptr;
    mutex_->lock();
    if (state) PyEval_RestoreThread(state);
  }
  static void give_back() { mutex_->unlock(); }
  // In a forked child the owner is a thread that does not exist.
  static void renew() { mutex_ = new std::recursive_mutex; }

 private:
  static inline auto* mutex_ = new std::recursive_mutex;
};

}  // namespace safe_ops::saved
