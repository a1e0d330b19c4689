// A node's watch on the tensors that stock's op would have saved. Note [Unchecked
// readers] in safe_ops/_autograd/readers.py has the rules, and that file applies them.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>

namespace safe_ops::readers {

// A reader of this kind has appeared. Python numbers the kinds, from 1.
void note(int reader);
// Some Function's ctx has kept a tensor, which only Python can look for.
void note_kept();
// Holds the object until no watch on that storage is left. See read_times.py.
void keep_while_watched(int64_t storage, std::shared_ptr<void> object);

// The fields of Overwrite in readers.py.
struct Overwrite {
  int64_t storage;
  std::optional<c10::Storage> memory;
  int64_t version, made;
  int later, earlier;
  uint64_t earlier_at;
};

// It holds no memory.
class Watch {
 public:
  Watch() = default;
  Watch(const Watch&) = delete;
  ~Watch();

  // Call these once the op has done its own writing. The tensor may be undefined.
  void add_input(const at::Tensor& t) { add(t, true); }
  void add_output(const at::Tensor& t) { add(t, false); }
  // In the node's backward. kept shows the saved-tensor hooks that the op ran under.
  void check(const torch::autograd::Node& node,
             const torch::autograd::SavedVariable& kept) const;

 private:
  friend void note(int reader);
  void add(const at::Tensor& t, bool is_input);
  void unlink();

  struct Entry {
    c10::VariableVersion counter;
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    uint32_t version, version_at_reader;
    int64_t made;
    int earlier;
    uint64_t earlier_at;
  };
  c10::SmallVector<Entry, 1> entries_;
  int later_ = 0;
  // Its place in the list of those that have met no reader yet.
  Watch *next_ = nullptr, **link_ = nullptr;
};

}  // namespace safe_ops::readers
