// Chooses the instruction set and the kind of store, and spreads the loops over threads.
#include "launch.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "loops.h"

namespace safe_ops::cpu {
namespace {

// Fewer elements than this are not worth waking a thread for.
constexpr int64_t kGrain = 32768;
// A smaller output is likely to be in cache still when the next layer reads it.
static const int64_t kLargeOutput = getenv("SO_LARGE") ? atol(getenv("SO_LARGE")) : 8 << 20;
static const int kMode = getenv("SO_MODE") ? atol(getenv("SO_MODE")) : 3;

const Loops& choose_loops() {
  // This is torch's own choice, which honours ATEN_CPU_CAPABILITY.
  [[maybe_unused]] const std::string capability = at::get_cpu_capability();
#if defined(__x86_64__)
  if (capability == "AVX512" && __builtin_cpu_supports("avx512bw")) return avx512;
  if (capability.starts_with("AVX") && __builtin_cpu_supports("avx2")) return avx2;
#elif defined(__aarch64__)
  // torch calls NEON its default, so only the variable can ask for plain loops.
  const char* asked = getenv("ATEN_CPU_CAPABILITY");
  if (!asked || std::string_view(asked) != "default") return neon;
#endif
  return plain;
}

const Loops& loops() {
  static const Loops& chosen = choose_loops();
  return chosen;
}

int64_t size_of(DType dtype) {
  int64_t size = 0;
  with_type(dtype, [&](auto type) { size = sizeof(type); });
  return size;
}

// Readies memory that is about to be written whole, and says whether to stream into it.
// Pages that were never touched cost a fault each, so ask for huge ones. The kernel
// zeroes those through the cache, which makes streaming into them a loss.
bool prepare_output(void* out, int64_t bytes) {
  if (bytes < kLargeOutput) return false;
#ifdef __linux__
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t first = (uintptr_t(out) + page - 1) & ~(page - 1);
  const uintptr_t last = (uintptr_t(out) + bytes) & ~(page - 1);
  unsigned char resident = 1;
  mincore(reinterpret_cast<void*>(last - page), page, &resident);
  if (!(resident & 1)) {
    if (kMode & 1) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
    return kMode & 4;
  }
#endif
  return (kMode & 2) && uintptr_t(out) % 64 == 0;
}

template <class Loop, class Args, class... Extra>
void spread(Loop loop, const Args& args, int64_t units, int64_t unit_size,
            Extra... extra) {
  at::parallel_for(0, units, ceil_div(kGrain, most(unit_size, 1)),
                   [&](int64_t begin, int64_t end) { loop(args, begin, end, extra...); });
}

void map(const Map& m) {
  const bool stream = m.out != m.x && prepare_output(m.out, m.count * size_of(m.dtype));
  spread(loops().map, m, ceil_div(m.count, kWord), kWord, stream);
}

void pack(const Pack& p) { spread(loops().pack, p, ceil_div(p.count, kWord), kWord); }

void argmax(const Lines& l) {
  spread(loops().argmax, l, argmax_units(l), l.size * least(l.inner, kColumns));
}

void put(const Lines& l) { spread(loops().put, l, l.outer * l.inner, 8); }

void pool(const Pool& p) {
  const int64_t row = p.width.out * p.channels;
  prepare_output(p.out, pool_units(p) * row * size_of(p.dtype));
  spread(loops().pool, p, pool_units(p), row * p.height.kernel * p.width.kernel);
}

void unpool(const Pool& p) {
  const int64_t plane = p.height.in * p.width.in * p.channels;
  prepare_output(p.out, p.planes * plane * size_of(p.dtype));
  spread(loops().unpool, p, p.planes, plane);
}

}  // namespace

const Kernels kernels = {map, pack, argmax, put, pool, unpool};

const char* instruction_set() { return loops().name; }

}  // namespace safe_ops::cpu
