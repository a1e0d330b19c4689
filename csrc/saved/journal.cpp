#include "journal.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/graph_task.h>

#include <deque>

#include "../bindings.h"
#include "listener.h"
#include "writer.h"

namespace safe_ops::saved::journal {
namespace {

constexpr size_t kMostEntries = 1 << 15;

enum class Owner { kInner, kLibrary, kUser };

// The GIL guards all of these.
auto& kept = *new std::deque<Entry>;
auto& inner_folders = *new std::vector<std::string>;
auto& owners = *new std::unordered_map<PyCodeObject*, Owner>;
allocfunc allocate_tensor = nullptr;
thread_local int64_t noted = 0;

Owner owner_of(PyCodeObject* code) {
  if (const auto found = owners.find(code); found != owners.end()) return found->second;
  Py_INCREF(code);
  const py::error_scope keep_pending_error;
  const char* name = PyUnicode_AsUTF8(code->co_filename);
  const std::string_view file = name ? name : "";
  const auto holds = [&](const std::string& folder) {
    return file.starts_with(folder);
  };
  return owners[code] = std::ranges::any_of(inner_folders, holds) ? Owner::kInner
                        : file.find("-packages") != file.npos     ? Owner::kLibrary
                                                                  : Owner::kUser;
}

void note() {
  const int64_t end = int64_t(at::sequence_number::peek());
  Entry entry{std::exchange(noted, end), end};
  if (entry.first == end || !listener::is_active() ||
      torch::autograd::get_current_graph_task_id() >= 0)
    return;
  PyFrameObject* frame = PyEval_GetFrame();
  Py_XINCREF(frame);
  while (frame && !entry.user.code) {
    PyCodeObject* code = PyFrame_GetCode(frame);
    const Owner owner = owner_of(code);
    const Place place{code, PyFrame_GetLasti(frame)};
    if (owner != Owner::kInner && !entry.library.code) entry.library = place;
    if (owner == Owner::kUser) entry.user = place;
    Py_DECREF(code);
    Py_SETREF(frame, entry.user.code ? nullptr : PyFrame_GetBack(frame));
  }
  entry.tick = now();
  if (kept.size() == kMostEntries) kept.pop_front();
  kept.push_back(entry);
}

}  // namespace

void install(std::vector<std::string> inner) {
  inner_folders = std::move(inner);
  auto* type = reinterpret_cast<PyTypeObject*>(THPVariableClass);
  if (allocate_tensor) return;
  allocate_tensor =
      std::exchange(type->tp_alloc, [](PyTypeObject* made, Py_ssize_t items) {
        note();
        return allocate_tensor(made, items);
      });
}

void note_write() {
  if (int64_t(at::sequence_number::peek()) == noted || !Py_IsInitialized() ||
      !PyGILState_GetThisThreadState() ||
      torch::autograd::get_current_graph_task_id() >= 0)
    return;
  const py::gil_scoped_acquire gil;
  note();
}

std::vector<Entry> entries() { return {kept.begin(), kept.end()}; }

}  // namespace safe_ops::saved::journal
