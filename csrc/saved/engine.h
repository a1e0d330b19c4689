// Lets a guard's hooks stay in C++, where they need neither the GIL nor a Python
// object.
#pragma once

#include <torch/csrc/autograd/saved_variable_hooks.h>
#include <torch/csrc/utils/python_stub.h>

#include <memory>

namespace safe_ops::guard {

// Given the innermost pack hook, without the GIL: the C++ form of its pair, or null.
using Shortcut =
    std::unique_ptr<torch::autograd::SavedVariableHooks> (*)(PyObject* pack);

// Offers each saved tensor's hooks to shortcut first, until it is set to null.
void set_shortcut(Shortcut shortcut);

}  // namespace safe_ops::guard
