// The kernels that patch() puts on stock's ops. _patch/switch.py is their twin.
//
// The dispatcher cannot take a kernel out while another thread may be calling it. So
// each is registered once, stays, and passes its op on unless a flag is set.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace safe_ops::patch {

// Registers the kernel of an op, such as "relu_", and returns the bit that switches it.
uint64_t install(const std::string& op);

// These take the bits of the ops that are patched. A thread's own come first.
void set_everywhere(uint64_t bits);
void set_on_this_thread(std::optional<uint64_t> bits);

}  // namespace safe_ops::patch
