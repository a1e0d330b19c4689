#include "cheap_ops.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/batch_norm_elemt.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/equal.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_dropout_backward.h>
#include <ATen/ops/ones_like.h>

#include "contents.h"
#include "lock.h"
#include "writer.h"

namespace safe_ops::saved {
namespace {

using torch::jit::Stack;

// A call's arguments, with no tensor among them.
class Arguments {
 public:
  // Moves each tensor to inputs. A Python number that stands as one is kept by value.
  Arguments(c10::ArrayRef<c10::IValue> values, std::vector<at::Tensor>& inputs) {
    for (const c10::IValue& value : values) {
      if (value.isTensorList()) {
        for (const c10::IValue& item : value.toListRef())
          inputs.push_back(item.toTensor());
        slots_.push_back({Role::kList, int64_t(value.toListRef().size())});
      } else if (!value.isTensor() || !value.toTensor().defined()) {
        slots_.push_back({Role::kConstant, value});
      } else if (value.toTensor().unsafeGetTensorImpl()->is_wrapped_number()) {
        const Unobserved unobserved;
        slots_.push_back({Role::kNumber, value.toTensor().item()});
      } else {
        inputs.push_back(value.toTensor());
        slots_.push_back({Role::kTensor, {}});
      }
    }
  }

  at::Tensor call(const c10::OperatorHandle& op,
                  const std::vector<at::Tensor>& inputs) const {
    Stack stack;
    auto next = inputs.begin();
    for (const auto& [role, value] : slots_) {
      if (role == Role::kConstant) stack.push_back(value);
      if (role == Role::kNumber)
        stack.emplace_back(at::native::wrapped_scalar_tensor(value.toScalar()));
      if (role == Role::kTensor) stack.emplace_back(*next++);
      if (role != Role::kList) continue;
      stack.emplace_back(std::vector<at::Tensor>(next, next + value.toInt()));
      next += value.toInt();
    }
    op.callBoxed(stack);
    return stack[0].toTensor();
  }

 private:
  enum class Role { kConstant, kNumber, kTensor, kList };
  std::vector<std::pair<Role, c10::IValue>> slots_;
};

// Batch norm from the statistics that it saved, in one pass and not three. CUDA's op
// ends in the very kernel that is called here. As a frozen norm of unit variance, the
// CPU's kernel does the same arithmetic. The inputs end with the mean and invstd.
at::Tensor normalise(std::vector<at::Tensor>& inputs, bool) {
  const at::Tensor &weight = inputs[1], &bias = inputs[2], &mean = inputs[3];
  if (mean.is_cuda())
    return at::batch_norm_elemt(inputs[0], weight, bias, mean, inputs[4], 0);
  return std::get<0>(at::native_batch_norm(inputs[0], inputs[4].mul(weight), bias, mean,
                                           at::ones_like(mean), false, 0, 0));
}

// This is for native_batch_norm. cuDNN's arithmetic is its own, so that op runs again.
bool normalises_alike(std::vector<at::Tensor> inputs, const Stack& results) {
  const at::Tensor x = inputs[0];
  if (inputs.size() != 3 || (x.is_cpu() && inputs[1].itemsize() < 4) ||
      x.numel() < 1024 || !x.is_contiguous(x.suggest_memory_format()) ||
      !inputs[1].is_contiguous() || !inputs[2].is_contiguous())
    return false;
  const at::Tensor& out = results[results.size() - 3].toTensor();
  thread_local std::map<std::tuple<bool, at::ScalarType, int64_t, bool>, int> agreed;
  inputs.push_back(results[results.size() - 2].toTensor());
  inputs.push_back(results.back().toTensor());
  return agrees(agreed[{x.is_cpu(), x.scalar_type(), x.dim(), x.is_contiguous()}], out,
                [&] { return normalise(inputs, false); });
}

// `to` has no call of its own at this level. It shows as a copy into fresh memory.
void record_cast(const Stack& stack, c10::function_ref<void()> run) {
  const at::Tensor &to = stack.end()[-3].toTensor(), from = stack.end()[-2].toTensor();
  if (to.scalar_type() == from.scalar_type() || to.device() != from.device() ||
      !storage_of(to) || !is_temporary(to))
    return run();
  contents::record(from, [&, out = to](bool wanted) {
    run();
    if (!wanted || !Record::can_watch(out)) return Made{};
    return Made{out, [region = Region::of(out)](std::vector<at::Tensor>& inputs, bool) {
                  const auto options = inputs[0].options().dtype(region.type);
                  return at::empty_strided(region.sizes, region.strides, options)
                      .copy_(inputs[0]);
                }};
  });
}

// Dropout on a GPU. Its backward does the same arithmetic on a given mask, except that
// there the forward rounds 1 - p before it divides.
void record_dropout(const Stack& stack, c10::function_ref<void()> run) {
  const at::Tensor x = stack.end()[-3].toTensor();
  const double kept = 1 - stack.end()[-2].toDouble();
  if (!(0 < kept && kept < 1) || !stack.back().toOptional<bool>().value_or(true))
    return run();
  const double scale = 1 / (x.is_cpu() || x.itemsize() == 8 ? kept : float(kept));
  contents::record(x, [&](bool wanted) {
    run();
    if (!wanted) return Made{};
    const Replay replay = [scale](std::vector<at::Tensor>& inputs, bool) {
      return at::native_dropout_backward(inputs[0], inputs[1], scale);
    };
    const at::Tensor &out = stack.end()[-2].toTensor(), &mask = stack.back().toTensor();
    std::vector<at::Tensor> inputs{x, mask};
    thread_local std::map<std::tuple<c10::DeviceType, at::ScalarType, double>, int>
        agreed;
    if (agreed.size() > 256) agreed.clear();  // The rate may follow a schedule.
    int& count = agreed[{x.device().type(), x.scalar_type(), kept}];
    return agrees(count, out, [&] { return replay(inputs, false); })
               ? Made{out, replay, {mask}}
               : Made{};
  });
}

// The next two are operators of csrc/ops/. Each is replayed by one whose arguments are
// the input, a second input, a mask or statistics, the result, and these constants.
Replay into(const char* name, const at::Tensor& out, bool has_second, bool has_extra,
            Stack constants) {
  return [=, op = c10::Dispatcher::singleton().findSchemaOrThrow(name, ""),
          region = Region::of(out)](std::vector<at::Tensor>& inputs, bool owns_first) {
    const at::Tensor& x = inputs[0];
    const at::Tensor result =
        owns_first && x.strides().equals(region.strides)
            ? x
            : at::empty_strided(region.sizes, region.strides, x.options());
    Stack stack{x, has_second ? inputs[1] : c10::IValue(),
                has_extra ? inputs.back() : c10::IValue(), result};
    stack.insert(stack.end(), constants.begin(), constants.end());
    op.callBoxed(stack);
    return result;
  };
}

std::vector<at::Tensor> with_second(const c10::IValue& x, const c10::IValue& second) {
  if (second.isNone()) return {x.toTensor()};
  return {x.toTensor(), second.toTensor()};
}

void record_map(const Stack& stack, c10::function_ref<void()> run) {
  const Stack given = torch::jit::last(stack, 8).vec();
  contents::record(with_second(given[0], given[1]), [&](bool wanted) {
    run();
    if (!wanted) return Made{};
    const bool is_gated = !given[2].isNone();
    const at::Tensor& out = given[3].toTensor();
    // A mask that it has made serves as the gate, and is the one that its node keeps.
    const c10::IValue& gate = stack.back().isNone() ? given[2] : stack.back();
    return Made{out,
                into("safe_ops::map_into", out, !given[1].isNone(), is_gated,
                     {given[4], given[5], given[6], false}),
                is_gated ? std::vector{gate.toTensor()} : std::vector<at::Tensor>{}};
  });
}

void record_fused_norm(const Stack& stack, c10::function_ref<void()> run) {
  const Stack given = torch::jit::last(stack, 15).vec();
  contents::record(with_second(given[0], given[11]), [&](bool wanted) {
    run();
    if (!wanted) return Made{};
    const at::Tensor& out = stack.end()[-3].toTensor();
    return Made{out,
                into("safe_ops::normalise_into", out, !given[11].isNone(), true,
                     {given[8], given[9], given[10]}),
                {stack.end()[-2].toTensor()}};
  });
}

}  // namespace

bool agrees(int& count, const at::Tensor& out, c10::function_ref<at::Tensor()> replay) {
  if (count < 0 || count >= kAgreements) return count > 0;
  // A GPU's answer cannot be read during a graph capture.
  if (out.numel() < 1024 || (!out.is_cpu() && find_writer().is_capturing)) return false;
  const Unobserved unobserved;
  try {
    count = at::equal(replay(), out) ? count + 1 : -1;
  } catch (const c10::Error&) {  // Out of memory, or the program forbids a wait.
    return false;
  }
  return count > 0;
}

std::shared_ptr<const CheapOp> CheapOp::find(const c10::OperatorHandle& op,
                                             const Replays& replays) {
  const std::string name = c10::toString(op.operator_name());
  const auto made = [&](Kind kind, const c10::OperatorHandle& functional) {
    return std::make_shared<const CheapOp>(CheapOp{kind, op, functional});
  };
  // These are replayed by other ops, from what they leave behind.
  if (name == "aten::copy_") return made(Kind::kCast, op);
  if (name == "aten::native_dropout") return made(Kind::kDropout, op);
  if (name == "safe_ops::map_into") return made(Kind::kMap, op);
  if (name.starts_with("safe_ops::fused_norm")) return made(Kind::kFusedNorm, op);
  const auto found = replays.find(name);
  if (found == replays.end()) return nullptr;
  const std::string pure = found->second.substr(0, found->second.find('.'));
  return made(pure.ends_with("_batch_norm") ? Kind::kBatchNorm
              : pure == "aten::clone"       ? Kind::kClone
                                            : Kind::kPlain,
              c10::Dispatcher::singleton().findSchemaOrThrow(
                  pure.c_str(), op.operator_name().overload_name.c_str()));
}

void CheapOp::record(Stack& stack, c10::function_ref<void()> run) const {
  if (kind == Kind::kCast) return record_cast(stack, run);
  if (kind == Kind::kDropout) return record_dropout(stack, run);
  if (kind == Kind::kMap) return record_map(stack, run);
  if (kind == Kind::kFusedNorm) return record_fused_norm(stack, run);
  const auto given = torch::jit::last(stack, op.schema().arguments().size());
  const size_t first = stack.size() - given.size();
  const bool trains = kind == Kind::kBatchNorm && given[5].toBool();
  Stack without_statistics;  // They must not be updated twice, and are not read.
  if (trains) {
    const auto is_given = [&](int i) {
      return given[i].isTensor() && given[i].toTensor().defined();
    };
    // With no weight, they alone can make it work in a wider type than its input's.
    if (!is_given(1) && is_given(3) &&
        given[3].toTensor().dtype() != given[0].toTensor().dtype())
      return run();
    without_statistics = given.vec();
    without_statistics[3] = without_statistics[4] = c10::IValue();
  }
  std::vector<at::Tensor> inputs;
  Arguments arguments(trains ? without_statistics : given, inputs);
  contents::record(inputs, [&](bool wanted) {
    run();
    if (!wanted || inputs.empty()) return Made{};
    const at::Tensor& out = stack[first].toTensor();
    if (trains && op.schema().name() == "aten::native_batch_norm" &&
        normalises_alike(inputs, stack))
      return Made{
          out, normalise, {stack[first + 1].toTensor(), stack[first + 2].toTensor()}};
    Replay replay = [op = op, functional = functional,
                     arguments = std::move(arguments)](std::vector<at::Tensor>& tensors,
                                                       bool owns_first) {
      return arguments.call(owns_first ? op : functional, tensors);
    };
    return Made{out, std::move(replay), {}, kind == Kind::kClone, op != functional};
  });
}

}  // namespace safe_ops::saved
