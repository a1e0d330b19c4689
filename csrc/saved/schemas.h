// What an op does to each of its arguments: its schema, and the one table of what the
// schemas leave unsaid.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string_view>

namespace safe_ops::saved {

enum class Effect {
  kNothing,
  kWrites,
  kRefills,     // It copies into it, and so may well leave the values as they were.
  kOut,         // It may resize it first.
  kReshapes,    // It changes the tensor's sizes, strides or storage, and no byte.
  kRebinds,     // The same, unless it already is the second argument.
  kShares,      // It makes the storage copy-on-write.
  kStatistics,  // Batch norm saves and updates them in training, and never reads them
                // back.
  kNoise,       // RReLU saves it blank and then fills it. Backward needs it as filled.
};

struct Roles {
  std::vector<std::pair<size_t, Effect>> effects;
  size_t arguments = 0;
  int training = -1;  // The argument that must be true for kStatistics.
  bool is_view = false;
};

struct Unsaid {
  std::string_view op, argument;
  Effect effect;
};
constexpr Unsaid kUnsaid[] = {
#define SAFE_OPS_STATISTICS(op) \
  {op, "running_mean", Effect::kStatistics}, { op, "running_var", Effect::kStatistics }
    SAFE_OPS_STATISTICS("aten::batch_norm"),
    SAFE_OPS_STATISTICS("aten::instance_norm"),
    SAFE_OPS_STATISTICS("aten::native_batch_norm"),
    SAFE_OPS_STATISTICS("aten::cudnn_batch_norm"),
    SAFE_OPS_STATISTICS("aten::miopen_batch_norm"),
    SAFE_OPS_STATISTICS("aten::_batch_norm_impl_index"),
    SAFE_OPS_STATISTICS("aten::_batch_norm_with_update"),
    SAFE_OPS_STATISTICS("aten::_native_batch_norm_legit"),
    SAFE_OPS_STATISTICS("aten::batch_norm_update_stats"),
    SAFE_OPS_STATISTICS("aten::batch_norm_gather_stats"),
    SAFE_OPS_STATISTICS("aten::batch_norm_gather_stats_with_counts"),
#undef SAFE_OPS_STATISTICS
    {"aten::rrelu_with_noise", "noise", Effect::kNoise},
    {"aten::rrelu_with_noise_", "noise", Effect::kNoise},
    // `tensor.data = other` runs no op but this check.
    {"aten::_has_compatible_shallow_copy_type", "self", Effect::kRebinds},
    {"aten::_lazy_clone", "self", Effect::kShares},
    {"aten::requires_grad_", "self", Effect::kNothing},
    {"aten::detach_", "self", Effect::kNothing},
    {"aten::retain_grad", "self", Effect::kNothing},
    {"aten::record_stream", "self", Effect::kNothing},
    // How DDP and FSDP bring a tensor up to date.
    {"aten::copy_", "self", Effect::kRefills},
    {"aten::_foreach_copy_", "self", Effect::kRefills},
    {"aten::split_with_sizes_copy", "out", Effect::kRefills},
    {"fsdp::copy_", "tensor", Effect::kRefills},
    {"fsdp::split_with_sizes_copy", "out", Effect::kRefills},
};

inline Roles roles_of(const c10::FunctionSchema& schema) {
  Roles roles{{}, schema.arguments().size()};
  const std::string& name = schema.name();
  const auto op = c10::Dispatcher::singleton().findSchema(schema.operator_name());
  const bool reshapes = op && op->hasTag(at::Tag::inplace_view);
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    const c10::AliasInfo* alias = argument.alias_info();
    Effect effect = Effect::kNothing;
    if (alias && (alias->isWrite() || std::ranges::any_of(alias->containedTypes(),
                                                          &c10::AliasInfo::isWrite))) {
      effect = reshapes            ? Effect::kReshapes
               : argument.is_out() ? Effect::kOut
                                   : Effect::kWrites;
    } else if (alias) {
      roles.is_view = true;
    }
    for (const Unsaid& row : kUnsaid)
      if (row.op == name && row.argument == argument.name()) effect = row.effect;
    if (effect != Effect::kNothing) roles.effects.emplace_back(i, effect);
    if (argument.name() == "training" || argument.name() == "use_input_stats")
      roles.training = int(i);
  }
  // The collectives declare nothing, and keep only to the custom of the underscore.
  if (roles.effects.empty() && !name.starts_with("aten::") && name.ends_with("_"))
    roles.effects.emplace_back(0, Effect::kRefills);
  return roles;
}

}  // namespace safe_ops::saved
