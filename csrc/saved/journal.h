// Which line made which autograd nodes, at a cost that protect() can bear on every
// step.
//
// Every op that Python calls wraps its result in a new object, or writes in place. At
// either moment, the nodes that have been made since the last are put down to that
// line.
#pragma once

#include <Python.h>

#include <cstdint>
#include <string>
#include <vector>

namespace safe_ops::saved::journal {

struct Place {
  PyCodeObject* code = nullptr;
  int instruction = 0;

  bool operator==(const Place&) const = default;
};

// The nodes with the sequence numbers [first, end), of one thread.
struct Entry {
  int64_t first = 0, end = 0, tick = 0;
  Place library,
      user;  // The innermost frames outside `inner`, and outside any package.
};

// Starts for good. Frames of files in the `inner` folders are passed over. It needs the
// GIL.
void install(std::vector<std::string> inner);
// An op is about to write in place. This takes the GIL.
void note_write();
// The latest entries, oldest first. It needs the GIL.
std::vector<Entry> entries();

}  // namespace safe_ops::saved::journal
