#include "dropped.h"

#include <ATen/ops/empty_strided.h>
#include <torch/csrc/autograd/engine.h>

#include "escapes.h"
#include "lock.h"

namespace safe_ops::saved {

// The recipes that one stream has planned since the last backward. A GPU checks all
// their weights at once, since a check for each would double a step's launches.
struct Forward {
  std::optional<c10::Stream> stream;
  std::vector<std::weak_ptr<Contents>> steps;
  int checked_in = -1;

  static std::shared_ptr<Forward> on(std::optional<c10::Stream> stream) {
    constexpr size_t kMostSteps = 1 << 12;  // There may never be a backward.
    thread_local std::weak_ptr<Forward> latest;
    auto found = latest.lock();
    if (!found || found->checked_in >= 0 || found->stream != stream ||
        found->steps.size() > kMostSteps)
      latest = found = std::make_shared<Forward>(Forward{stream});
    return found;
  }
};

namespace {

namespace autograd = torch::autograd;

// What a tensor is to be rebuilt from, and through.
struct Plan {
  std::vector<Contents*> sources, steps;
  int64_t moved = 0, added = 0;  // The latter counts what only this plan would keep.
};

class Planner {
 public:
  Planner(int64_t bytes, std::optional<c10::Stream> stream)
      : bytes_(bytes), stream_(stream) {}

  bool through_recipe(Contents& contents) {
    // Memory is reused in the order of the stream that it was made on, and no other.
    if (!contents.recipe || contents.recipe->stream != stream_ ||
        ++tried_ > limits.most_steps ||
        (plan.moved += contents.recipe->moved) > limits.most_moved * bytes_)
      return false;
    plan.steps.push_back(&contents);
    return std::ranges::all_of(contents.recipe->operands, [&](const Operand& operand) {
      return reach(*operand.contents);
    });
  }

  Plan plan;

 private:
  bool reach(Contents& contents) {
    if (!seen_.insert(&contents).second) return true;
    const bool is_alive =
        contents.storage() && (!contents.is_foreign || contents.is_saved);
    const bool is_free = contents.is_kept || contents.bytes * limits.small <= bytes_;
    if (contents.held.expired() && !(is_alive && is_free)) {
      const size_t sources = plan.sources.size(), steps = plan.steps.size();
      const int64_t moved = plan.moved, added = plan.added;
      if (through_recipe(contents) &&
          (!is_alive || plan.added - added < contents.bytes))
        return true;
      for (size_t i = sources; i < plan.sources.size(); ++i)
        seen_.erase(plan.sources[i]);
      for (size_t i = steps; i < plan.steps.size(); ++i) seen_.erase(plan.steps[i]);
      plan.sources.resize(sources), plan.steps.resize(steps);
      plan.moved = moved, plan.added = added + contents.bytes;
      is_alive ? void(seen_.insert(&contents)) : void(seen_.erase(&contents));
      if (!is_alive) return false;
    }
    plan.sources.push_back(&contents);
    return true;
  }

  const int64_t bytes_;
  const std::optional<c10::Stream> stream_;
  std::unordered_set<Contents*> seen_;
  int64_t tried_ = 0;
};

const std::shared_ptr<CopyLog>& copies_of_sources() {
  static const auto& copies = *new auto(std::make_shared<CopyLog>());
  return copies;
}

std::shared_ptr<Record> record_of(Contents& contents) {
  if (auto held = contents.held.lock()) return held;
  const at::Tensor whole = Region(Span{0, contents.bytes}).view(contents.storage());
  whole.unsafeGetTensorImpl()->set_version_counter(contents.counter);
  auto held = std::make_shared<Record>(whole, copies_of_sources(), Purpose::kSource);
  held->start_watching();
  contents.held = held;
  return held;
}

// The dropped tensors that this backward has yet to ask for.
int64_t awaited(Contents& contents, int backward) {
  if (std::exchange(contents.backward, backward) != backward) contents.unpacked = 0;
  return backward < 0 ? 0 : contents.savers - contents.unpacked;
}

// Backward may run on another stream than the one that the memory was made on.
void note_use(const at::Tensor& t) {
  if (const auto stream = contents::stream_of(t))
    c10::impl::VirtualGuardImpl(t.device().type())
        .recordDataPtrOnStream(t.storage().data_ptr(), *stream);
}

class Rebuilder {
 public:
  c10::Storage rebuild(const std::shared_ptr<Contents>& contents) {
    if (const auto found = shared_.find(contents.get()); found != shared_.end())
      return found->second;
    std::shared_ptr<Record> held;
    {
      const Lock lock;
      if (contents->rebuilt) return contents->rebuilt;
      held = contents->held.lock();
    }
    if (held) return shared_[contents.get()] = read(std::move(held));
    c10::Storage memory = replay(*contents->recipe);
    if (readers_[contents.get()] > 1) shared_[contents.get()] = memory;
    const Lock lock;
    if (awaited(*contents, backward_) > 0) remember(contents, memory);
    return memory;
  }

  // What several ops read is made once, and none of them may overwrite it.
  void count_readers(const Contents& contents) {
    if (readers_[&contents]++ || contents.rebuilt || !contents.held.expired()) return;
    for (const Operand& operand : contents.recipe->operands)
      count_readers(*operand.contents);
  }

  void check_weights(Forward& forward) {
    std::vector<std::shared_ptr<Contents>> steps;
    Checksum::Checks checks;
    const Lock lock;
    if (backward_ < 0 || std::exchange(forward.checked_in, backward_) == backward_)
      return;
    for (const auto& weak : forward.steps) {
      if (!steps.emplace_back(weak.lock())) continue;
      for (const auto& [contents, region, checksum] : steps.back()->recipe->operands) {
        const auto held = checksum.is_on_device() ? contents->held.lock() : nullptr;
        if (const at::Tensor values = held ? intact(*held) : at::Tensor();
            values.defined() &&
            (!forward.stream || values.device() == forward.stream->device()))
          checks.emplace_back(&checksum, lent(held, values));
      }
    }
    Checksum::verify_together(checks);
  }

  // Whether this is a source's own memory, which lives only as long as its record.
  static bool is_borrowed(const c10::Storage& memory) { return !memory.resizable(); }

 private:
  // Undefined if the source has been freed, or written with no copy made.
  static at::Tensor intact(Record& held) {
    const at::Tensor copy = held.copy(), values = copy.defined() ? copy : held.live();
    const bool is_whole = values.storage().nbytes() >= values.nbytes();
    return held.loss() == Loss::kNone && is_whole ? values : at::Tensor();
  }

  c10::Storage read(std::shared_ptr<Record> held) {
    const at::Tensor values = intact(*held);
    TORCH_CHECK(
        values.defined(),
        "one of the variables needed for gradient computation has been modified by an "
        "inplace operation: recompute() was to rebuild a tensor from memory that has "
        "since been freed, or written outside PyTorch's ops. Run this without "
        "recompute().");
    return lent(std::move(held), values);
  }

  c10::Storage lent(std::shared_ptr<Record> held, const at::Tensor& values) {
    note_use(values);
    alive_.emplace_back(std::move(held), values);
    return twin_of(storage_of(values));
  }

  c10::Storage replay(const Recipe& recipe) {
    std::vector<at::Tensor> inputs;
    for (const Operand& operand : recipe.operands) {
      c10::Storage memory = rebuild(operand.contents);
      operand.checksum.verify(memory);
      inputs.push_back(operand.region.view(std::move(memory), 0, true));
    }
    const c10::Storage& first = inputs[0].storage();
    if (recipe.is_copy && !is_borrowed(first)) return first;
    const UnderSettings as_in_forward(recipe.settings);
    at::Tensor out =
        recipe.replay(inputs, first.use_count() == 1 && !is_borrowed(first));
    if (!(Region::of(out) == recipe.result)) {  // An op that had worked in place.
      const auto options = out.options().dtype(recipe.result.type);
      out = at::empty_strided(recipe.result.sizes, recipe.result.strides, options)
                .copy_(out);
    }
    return out.storage();
  }

  // A backward may end before it has asked for all.
  static void remember(const std::shared_ptr<Contents>& contents,
                       const c10::Storage& memory) {
    contents->rebuilt = memory;
    autograd::Engine::get_default_engine().queue_callback(
        [weak = std::weak_ptr(contents)] {
          const Lock lock;
          if (const auto left = weak.lock()) left->rebuilt = {};
        });
  }

  const int backward_ = autograd::get_current_graph_task_id();
  std::unordered_map<const Contents*, int> readers_;
  std::unordered_map<const Contents*, c10::Storage> shared_;
  std::vector<std::pair<std::shared_ptr<Record>, at::Tensor>> alive_;
};

}  // namespace

std::shared_ptr<Dropped> Dropped::attempt(const at::Tensor& t) {
  return make(t, false);
}

std::shared_ptr<Dropped> Dropped::hold(const at::Tensor& t) { return make(t, true); }

std::shared_ptr<Dropped> Dropped::make(const at::Tensor& t, bool is_held) {
  const Lock lock;
  const auto contents =
      autograd::get_current_graph_task_id() < 0 ? contents::of(t) : nullptr;
  if (!contents) return nullptr;
  Planner planner(contents->bytes, contents::stream_of(t));
  Plan& plan = planner.plan;
  const bool can = !contents->is_kept &&
                   Region::of(t).bytes * limits.most_parts >= contents->bytes &&
                   contents->held.expired() && planner.through_recipe(*contents);
  const bool is_join = can && contents->recipe->operands.size() > 1 &&
                       contents->recipe->moved <= 2 * contents->bytes;
  if (!can || plan.added * (is_join ? 1 : 2) > contents->bytes) {
    if (!is_held) {
      if (!contents->is_kept && t.grad_fn()) tally.second += contents->bytes;
      contents->is_kept = contents->is_saved = true;
      if (!contents->is_planned) contents->recipe.reset(), contents->depth = 0;
      return nullptr;
    }
    if (contents->is_foreign || Region::of(t).bytes * 2 <= contents->bytes)
      return nullptr;
    plan = {{contents.get()}};
  }
  std::shared_ptr<Dropped> dropped(new Dropped(contents, t));
  if (plan.steps.empty() || !escapes::kHearsEveryPointer)
    dropped->checksum_ = Checksum(twin_of(storage_of(t)), dropped->region_.span);
  if (!contents->savers++ && !plan.steps.empty())
    tally.first += contents->bytes - plan.added;
  dropped->forward_ = Forward::on(contents::stream_of(t));
  for (Contents* step : plan.steps)
    if (!std::exchange(step->is_planned, true))
      dropped->forward_->steps.push_back(step->weak_from_this());
  for (Contents* source : plan.sources) {
    auto& dependents = dropped->sources_.emplace_back(record_of(*source))->dependents;
    if (dependents.size() == dependents.capacity())
      std::erase_if(dependents, [](const auto& weak) { return weak.expired(); });
    dependents.push_back(dropped);
  }
  return dropped;
}

void Dropped::keep_if_within(std::vector<std::shared_ptr<Dropped>> all, int64_t bytes) {
  std::erase_if(all, [](const auto& dropped) { return dropped->sources_.empty(); });
  std::unordered_set<std::shared_ptr<Contents>> distinct;
  for (const auto& dropped : all)
    if (distinct.insert(dropped->contents_).second) bytes -= dropped->contents_->bytes;
  if (bytes < 0 || all.empty() || autograd::get_current_graph_task_id() >= 0) return;
  const Unobserved unobserved;
  std::unordered_map<Contents*, std::shared_ptr<Record>> kept;
  std::unordered_set<Contents*> rebuilt;
  try {
    for (const auto& contents : distinct) {
      Rebuilder rebuilder;
      {
        const Lock lock;
        // One that is still alive may be saved again, and would then be kept twice.
        if (!contents->held.expired() || contents->storage()) {
          kept[contents.get()] = record_of(*contents);
          continue;
        }
        rebuilder.count_readers(*contents);
      }
      const at::Tensor whole =
          Region(Span{0, contents->bytes}).view(rebuilder.rebuild(contents));
      if (contents->recipe->stream != contents::stream_of(whole)) return;
      rebuilt.insert(contents.get());
      // No one else can reach this memory, so its record need not watch it.
      kept[contents.get()] =
          std::make_shared<Record>(whole, copies_of_sources(), Purpose::kSource);
    }
  } catch (
      const std::exception&) {  // Out of memory. The source is copied, or found lost.
    return;
  }
  const Lock lock;
  for (const auto& dropped : all) {
    dropped->contents_->held = kept[dropped->contents_.get()];
    dropped->sources_ = {kept[dropped->contents_.get()]};
    if (rebuilt.contains(dropped->contents_.get()))
      dropped->own_ = dropped->sources_[0]->live().storage();
  }
}

Dropped::~Dropped() {
  const Lock lock;
  --contents_->savers;
  contents_->unpacked -= unpacked_in_ >= 0 && unpacked_in_ == contents_->backward;
  if (contents_->savers <= contents_->unpacked) contents_->rebuilt = {};
  sources_.clear();
  own_ = {};
  contents_.reset();
}

void Dropped::check() const {
  if (!may_be_overwritten_) check_.enforce();
}

void Dropped::allow_overwrite() { may_be_overwritten_ |= check_.holds(); }

at::Tensor Dropped::unpack() {
  const Unobserved unobserved;
  const int backward = autograd::get_current_graph_task_id();
  Rebuilder rebuilder;
  c10::Storage memory;
  {
    const Lock lock;
    awaited(*contents_, backward);
    contents_->unpacked +=
        std::exchange(unpacked_in_, backward) != backward && backward >= 0;
    if (!(memory = own_)) rebuilder.count_readers(*contents_);
  }
  rebuilder.check_weights(*forward_);
  memory ? note_use(region_.view(memory)) : void(memory = rebuilder.rebuild(contents_));
  checksum_.verify(memory);
  {
    const Lock lock;
    if (awaited(*contents_, backward) <= 0) contents_->rebuilt = {};
  }
  // Only torch's own backwards are sure to leave what they are given as it is.
  const auto node = autograd::get_current_node();
  const bool is_read_only = node && is_generated(*node.get());
  if (Rebuilder::is_borrowed(memory) || (memory.use_count() > 1 && !is_read_only))
    memory = Region(Span{0, contents_->bytes}).view(memory).clone().storage();
  // The sources go before the node makes its results, or the peak could pass stock's.
  if (is_read_only && !autograd::get_current_graph_task_keep_graph()) {
    const Lock lock;
    own_ = memory;
    sources_.clear();
  }
  return region_.view(std::move(memory), 0, true);
}

c10::Storage Dropped::give_up_source() {
  const Lock lock;
  if (sources_.size() != 1 || sources_[0].use_count() != 1 ||
      sources_[0] != contents_->held.lock() || sources_[0]->loss() != Loss::kNone ||
      sources_[0]->copy().defined())
    return {};
  c10::Storage memory = sources_[0]->live().storage();
  const bool is_unseen =
      holders_of(memory) == 2;  // These are the record and this variable.
  if (!is_unseen || !may_reuse(memory) || int64_t(memory.nbytes()) != contents_->bytes)
    return {};
  contents::forget(memory.unsafeGetStorageImpl());
  sources_.clear();
  // Autograd would not add to a storage in place if Python had ever seen it.
  c10::Storage fresh(c10::Storage::use_byte_size_t{}, memory.nbytes(),
                     memory.set_data_ptr(c10::DataPtr(nullptr, memory.device())),
                     memory.allocator(), true);
  memory.set_nbytes(0);
  return fresh;
}

at::Tensor Dropped::take(bool is_last) {
  TORCH_CHECK(!sources_.empty(), "safe_ops: a tensor was taken after its last use");
  c10::Storage own = is_last ? give_up_source() : c10::Storage();
  if (own) checksum_.verify(own);
  const at::Tensor t = own ? region_.view(std::move(own), 0, true) : unpack();
  const Lock lock;
  if (is_last) sources_.clear();
  return t;
}

std::vector<std::pair<int64_t, int64_t>> Dropped::storages() const {
  std::vector<std::pair<int64_t, int64_t>> listed;
  for (const auto& source : sources_)
    listed.emplace_back(source->storage_id(), source->region.bytes);
  return listed;
}

}  // namespace safe_ops::saved
