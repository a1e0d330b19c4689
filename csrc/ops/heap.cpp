// glibc's posix_memalign takes a larger block, and frees the slivers on either side of
// the aligned part. Those stay in its caches of small chunks, where they are not
// merged. So a freed tensor is too small for the next request of its own size, and the
// heap grows instead. A block from malloc that we align ourselves is freed whole.
#include "heap.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>

#include <cstdlib>

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace safe_ops {

#ifdef __GLIBC__
namespace {

class Allocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    const bool fits = bytes > 0 && bytes < size_t{1} << 62;
    char* block = static_cast<char*>(fits ? malloc(bytes + c10::gAlignment) : nullptr);
    if (!block) return stocks()->allocate(bytes);  // For its error.
    const uint64_t offset = c10::gAlignment - uintptr_t(block) % c10::gAlignment;
    void* data = block + offset;
    static_cast<uint64_t*>(data)[-1] = kOurs | offset;
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, release, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  static c10::Allocator* stocks() { return c10::GetDefaultCPUAllocator(); }

 private:
  // The word before one of glibc's own blocks is a size, which never has these bits.
  static constexpr uint64_t kOurs = uint64_t{0xa5} << 56;

  // Raw memory may date from before this allocator.
  static void release(void* data) {
    const uint64_t offset =
        data ? static_cast<uint64_t*>(data)[-1] ^ kOurs : ~uint64_t{0};
    if (offset > c10::gAlignment) return stocks()->raw_deallocate(data);
    c10::profiledCPUMemoryReporter().Delete(data);
    free(static_cast<char*>(data) - offset);
  }
};

// Some builds of torch bring another allocator, and users preload their own.
bool stock_runs_on_glibc() {
  const auto in_use = [] {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored \
    "-Wdeprecated-declarations"  // mallinfo2 needs glibc 2.33.
    const struct mallinfo info = mallinfo();
#pragma GCC diagnostic pop
    return unsigned(info.uordblks) + unsigned(info.hblkhd);
  };
  constexpr unsigned kBytes = 100'000;
  const unsigned before = in_use();
  const c10::DataPtr sample = Allocator::stocks()->allocate(kBytes);
  if (in_use() - before - kBytes > kBytes) return false;
  // tcmalloc answers mallinfo too, but keeps no size before a block.
  const size_t size = malloc_usable_size(sample.get());
  return size - kBytes < 4096 &&
         (static_cast<size_t*>(sample.get())[-1] & ~size_t{7}) - size <= 16;
}

}  // namespace

bool allocate_without_slivers() {
  static const bool is_installed = [] {
    // With that variable, torch aligns to pages and asks for huge ones.
    if (c10::GetCPUAllocator() != Allocator::stocks() ||
        getenv("THP_MEM_ALLOC_ENABLE") || !stock_runs_on_glibc())
      return false;
    c10::SetCPUAllocator(new Allocator);
    return c10::GetCPUAllocator() != Allocator::stocks();
  }();
  return is_installed;
}
#else
bool allocate_without_slivers() { return false; }
#endif

}  // namespace safe_ops
