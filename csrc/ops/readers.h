// A node's watch on the tensors that stock's op would have saved. Note [Unchecked
// readers] in safe_ops/_autograd/readers.py has the rules, and that file applies them.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>

namespace safe_ops::readers {

// A block of saved-tensor hooks has begun or ended.
void note_block();
// Holds the object until no watch on that storage is left. See read_times.py.
void keep_while_watched(int64_t storage, std::shared_ptr<void> object);

// As a backward starts and ends. The first needs the GIL. It gives the memory, the
// version and the maker of each overwritten tensor that anything could still read.
std::vector<std::tuple<c10::Storage, int64_t, int64_t>> begin_backward();
void end_backward();

// The fields of Overwrite in readers.py.
struct Overwrite {
  int64_t storage;
  std::optional<c10::Storage> memory;
  int64_t watched_version, made;
  bool has_later_block;
  int64_t earlier_block;
};

// It holds no memory.
class Watch {
 public:
  Watch() = default;
  Watch(const Watch&) = delete;
  ~Watch() { end(); }

  // Call these once the op has done its own writing. The tensor may be undefined.
  void add_input(const at::Tensor& t) { add(t, true); }
  void add_output(const at::Tensor& t) { add(t, false); }
  // In the node's backward. kept shows the saved-tensor hooks that the op ran under.
  void check(const torch::autograd::SavedVariable& kept) const;
  void end();

 private:
  friend void note_block();
  friend decltype(begin_backward()) begin_backward();
  void add(const at::Tensor& t, bool is_input);

  struct Entry {
    c10::VariableVersion counter;
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    // Not of a leaf, since even a weak reference would make swap_tensors() fail.
    std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>>
        tensor;
    uint32_t version, version_at_block;
    int64_t made, earlier_block;
  };
  c10::SmallVector<Entry, 1> entries_;
  bool has_met_block_ = false;
  Watch *next_ = nullptr, **link_ = nullptr;  // In the list of all, the newest first.
};

}  // namespace safe_ops::readers
