#pragma once

namespace safe_ops {

// Makes the CPU's tensors come from malloc, and not from posix_memalign, for the rest
// of the process. It does nothing unless torch's own is in use and runs on glibc's.
bool allocate_without_slivers();

}  // namespace safe_ops
