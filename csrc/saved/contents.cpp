#include "contents.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/python_variable.h>

#include "escapes.h"
#include "listener.h"
#include "lock.h"
#include "watch.h"

namespace safe_ops::saved {
namespace {

auto& known = *new WeakMap<c10::StorageImpl, std::shared_ptr<Contents>>;
int64_t blocks_anywhere = 0;
thread_local int blocks = 0;
thread_local uint64_t first_node = 0;  // Of the outermost block.
thread_local bool is_in_op = false;

bool is_parameter(const at::TensorBase& base) {
  PyObject* object = python_object_of(base);
  return object &&
         PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(ParameterClass));
}

// A pretrained weight is often mapped from its file. Whether NumPy has seen such memory
// leaves no mark, so the weight must be the only holder.
bool is_mapped_weight(const at::Tensor& t) {
  if (!is_ordinary(t) || t.is_inference() ||
      !is_parameter(t.is_view() ? t._base() : t) ||
      !is_privately_mapped(t.storage().data_ptr()))
    return false;
  const auto watch = Watch::find(storage_of(t));
  return (watch && watch->is_armed()) || contents::are_known(storage_of(t)) ||
         (holders_of(t.storage()) == 1 + t.is_view() &&
          escapes::can_be_seen(storage_of(t)));
}

bool add_operands(at::TensorList tensors, Recipe& recipe) {
  for (const at::Tensor& t : tensors) {
    recipe.operands.push_back({contents::of(t), {}});
    if (!recipe.operands.back().contents) return false;
    recipe.moved += (recipe.operands.back().region = Region::of(t)).bytes;
  }
  return true;
}

// Call it before the op runs, which may overwrite its first operand.
void take_checksums(Recipe& recipe) {
  for (auto& [contents, region, checksum] : recipe.operands) {
    // What is foreign is a source only if stock's backward reads it too.
    if (contents->is_exposed && !contents->is_foreign)
      checksum = Checksum(twin_of(contents->weak._unsafe_get_target()), region.span);
  }
}

}  // namespace

Contents::Contents(const at::Tensor& t)
    : weak(t.storage().getWeakStorageImpl()),
      counter(t.unsafeGetTensorImpl()->version_counter()),
      bytes(int64_t(t.storage().nbytes())) {}

c10::Storage Contents::storage() const {
  c10::Storage storage(weak.lock());
  const bool is_same =
      is_current && storage && int64_t(storage.nbytes()) == bytes &&
      (escapes::kHearsEveryPointer || counter.current_version() == version);
  return is_same ? storage : c10::Storage();
}

void contents::start() {
  listener::catch_up();
  const Lock lock;
  if (!blocks) first_node = at::sequence_number::peek();
  ++blocks, ++blocks_anywhere;
  listener::retain(false);
}

void contents::stop() {
  const Lock lock;
  --blocks;
  listener::release();
  if (--blocks_anywhere) return;
  for (c10::StorageImpl* storage : known.keys()) forget(storage);
}

bool contents::is_recording() { return is_in_block() && c10::GradMode::is_enabled(); }

bool contents::is_in_block() {
  return blocks && !is_in_op && !Unobserved::is_active() &&
         !listener::is_inside_an_op() &&
         torch::autograd::get_current_graph_task_id() < 0;
}

std::optional<c10::Stream> contents::stream_of(const at::Tensor& t) {
  if (t.is_cpu()) return {};
  return c10::impl::VirtualGuardImpl(t.device().type()).getStream(t.device());
}

bool contents::are_known(c10::StorageImpl* storage) { return known.find(storage); }

void contents::forget(c10::StorageImpl* storage) {
  const auto* found = known.find(storage);
  if (!found) return;
  const std::shared_ptr<Contents> ended = *found;
  ended->is_current = false;
  known.erase(storage);
  const auto watch = Watch::find(storage);
  if (!(watch && watch->is_armed()) && !ended->weak.expired()) escapes::disarm(storage);
}

std::shared_ptr<Contents> contents::of(const at::Tensor& t) {
  if (!blocks_anywhere || !(Record::can_watch(t) || is_mapped_weight(t)) ||
      !t.storage().nbytes())
    return nullptr;
  c10::StorageImpl* storage = storage_of(t);
  if (const auto* found = known.find(storage); found && (*found)->storage())
    return *found;
  forget(storage);
  const auto made = known[storage] = std::make_shared<Contents>(t);
  const at::TensorBase& base = t.is_view() ? t._base() : t;
  const auto& node = base.grad_fn();
  made->is_kept = !node && (base.requires_grad() || is_parameter(base));
  // A Function may return memory that it writes again, as a replayed CUDA graph does.
  made->is_foreign =
      node ? node->sequence_nr() < first_node || is_python_function(*node.get())
           : !is_parameter(base);
  made->is_exposed = !node || holders_of(t.storage()) > 1 + t.is_view();
  escapes::arm(storage, true);
  return made;
}

void contents::record(at::TensorList inputs, c10::function_ref<Made(bool)> run) {
  if (!is_recording()) return void(run(false));
  auto recipe = std::make_unique<Recipe>();
  bool can_replay = false;
  {
    const Lock lock;
    can_replay = add_operands(inputs, *recipe);
  }
  // Otherwise each dropped tensor has a checksum, which covers all that it is made of.
  if (can_replay && escapes::kHearsEveryPointer) take_checksums(*recipe);
  is_in_op = true;
  const std::shared_ptr<void> leave(nullptr, [](void*) { is_in_op = false; });
  Made made = run(can_replay);
  const Lock lock;
  if (!made.replay || !storage_of(made.out) || are_known(storage_of(made.out)) ||
      !add_operands(made.extras, *recipe))
    return;
  int depth = 0;
  for (const Operand& operand : recipe->operands)
    depth = std::max(depth, operand.contents->depth);
  const auto result = of(made.out);
  if (result) {  // An op in place leaves it where it was.
    result->version += made.bumps_after;
    const bool is_in_place = made.out.is_alias_of(inputs[0]);
    result->is_foreign = is_in_place && recipe->operands[0].contents->is_foreign;
    result->is_exposed = is_in_place && recipe->operands[0].contents->is_exposed;
  }
  if (!result || depth >= limits.most_depth ||
      !made.out.is_non_overlapping_and_dense() ||
      int64_t(made.out.nbytes()) != result->bytes)
    return;
  recipe->replay = std::move(made.replay);
  recipe->result = Region::of(made.out);
  recipe->stream = stream_of(made.out);
  recipe->is_copy = made.is_copy && recipe->operands[0].region == recipe->result &&
                    recipe->operands[0].contents->bytes == result->bytes;
  recipe->moved = recipe->is_copy ? 0 : recipe->moved + result->bytes;
  result->depth = depth + 1;
  result->recipe = std::move(recipe);
}

}  // namespace safe_ops::saved
