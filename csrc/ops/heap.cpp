// glibc's posix_memalign takes a larger block, and frees the slivers on either side of
// the aligned part. Those stay in its caches of small chunks, where they are not
// merged. So a freed tensor is too small for the next request of its own size, and the
// heap grows instead. A block from malloc that we align ourselves is freed whole.
#include "heap.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>

#include <atomic>
#include <cstdlib>

#ifdef __GLIBC__
#include <dlfcn.h>
#include <malloc.h>
#endif

namespace safe_ops {

#ifdef __GLIBC__
namespace {

// The addresses that we have handed out. torch frees raw memory through whichever
// allocator is current, so that may be asked to free a block of stock's. A fixed table
// needs no lock, and puts no blocks of its own between the tensors.
class Addresses {
 public:
  bool add(void* data) { return replace(data, nullptr, data); }
  bool remove(void* data) { return replace(data, data, nullptr); }

 private:
  bool replace(void* data, void* from, void* to) {
    for (auto& slot : rows_[uint64_t(data) * 0x9e3779b97f4a7c15 >> (64 - kRowBits)]) {
      void* expected = from;
      if (slot.load() == from && slot.compare_exchange_strong(expected, to))
        return true;
    }
    return false;
  }

  static constexpr int kRowBits = 13;
  alignas(64) std::atomic<void*> rows_[1 << kRowBits][8];
} ours;

class Allocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    const bool fits = bytes > 0 && bytes < size_t{1} << 62;
    char* block = static_cast<char*>(fits ? malloc(bytes + c10::gAlignment) : nullptr);
    if (!block) return stocks()->allocate(bytes);  // For its error.
    void* data = block + c10::gAlignment - uintptr_t(block) % c10::gAlignment;
    if (!ours.add(data)) return free(block), stocks()->allocate(bytes);
    static_cast<void**>(data)[-1] = block;
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, release, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  static c10::Allocator* stocks() { return c10::GetDefaultCPUAllocator(); }

 private:
  static void release(void* data) {
    if (!data || !ours.remove(data)) return stocks()->raw_deallocate(data);
    c10::profiledCPUMemoryReporter().Delete(data);
    free(static_cast<void**>(data)[-1]);
  }
};

// Users preload other allocators, and some builds of torch bring one.
bool stock_runs_on_glibc() {
  const auto library_of = [](const char* symbol) {
    Dl_info found{};
    dladdr(dlsym(RTLD_DEFAULT, symbol), &found);
    return found.dli_fbase;
  };
  if (library_of("posix_memalign") != library_of("gnu_get_libc_version")) return false;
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
  return in_use() - before - kBytes <= kBytes;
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
