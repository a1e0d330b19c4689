// What an op does to each of its arguments: its schema, and the tables of
// torch_assumptions.h.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "../torch_assumptions.h"

namespace safe_ops::saved {

// Whether an op's kernel is known to write only what its schema declares.
enum class Trust { kNone, kTorch, kOurs };

template <class Visit>
void each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList() && !value.isIntList()) {
    for (const c10::IValue& item : value.toListRef()) each_tensor(item, visit);
  }
}

struct Roles {
  std::vector<std::pair<size_t, Effect>> effects;
  size_t arguments = 0;
  int training = -1;  // The argument that must be true for kStatistics.
  Trust trust = Trust::kNone;
  bool is_view = false, is_heard = false, may_draw = false;

  // Calls visit(tensor, effect) for each tensor that this call changes.
  template <class Values, class Visit>
  void each_target(const Values& values, const Visit& visit) const {
    for (const auto& [place, effect] : effects) {
      if (effect == Effect::kStatistics && training >= 0 && !values[training].toBool())
        continue;
      each_tensor(values[place],
                  [&, effect = effect](const at::Tensor& t) { visit(t, effect); });
    }
  }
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
    roles.may_draw |= argument.name() == "generator";
    for (const Unsaid& row : kUnsaid)
      if (row.op == name && row.argument == argument.name()) effect = row.effect;
    if (effect != Effect::kNothing) roles.effects.emplace_back(i, effect);
    if (argument.type() == c10::BoolType::get() &&
        (argument.name() == "training" || argument.name() == "use_input_stats"))
      roles.training = int(i);
  }
  roles.may_draw |= op && op->hasTag(at::Tag::nondeterministic_seeded);
  // These read only a shape, as a view does.
  if (name.starts_with("aten::new_") ||
      (name.starts_with("aten::") && name.ends_with("_like")))
    roles.is_view = true;
  // The collectives declare nothing, and keep only to the custom of the underscore.
  if (roles.effects.empty() && roles.arguments && !name.starts_with("aten::") &&
      name.ends_with("_"))
    roles.effects.emplace_back(0, Effect::kRefills);
  if (name.starts_with("aten::")) roles.trust = Trust::kTorch;
  if (name.starts_with("safe_ops::")) roles.trust = Trust::kOurs;
  roles.is_heard = !roles.effects.empty() || roles.trust == Trust::kOurs ||
                   std::ranges::count(kReaders, name);
  return roles;
}

}  // namespace safe_ops::saved
