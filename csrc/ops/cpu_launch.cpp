// Chooses the instruction set and the kind of store, and spreads work over threads.
#include "cpu_launch.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/Version.h>

#if __has_include(<torch/csrc/stable/c/shim.h>)
#include <torch/csrc/stable/c/shim.h>
#define SAFE_OPS_HAS_PARALLEL_FOR
#else
#include <ATen/TensorIterator.h>
#include <ATen/ops/from_blob.h>
#endif

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "../kernels/cpu/loops.h"
#include "../kernels/cpu/norm_schedule.h"

namespace safe_ops::cpu {
namespace {

// A smaller output is likely to be in cache still when the next layer reads it.
constexpr int64_t kLargeOutput = 8 << 20;

const Loops& choose_loops() {
  // This is torch's own choice, which honours ATEN_CPU_CAPABILITY.
  [[maybe_unused]] const std::string capability = at::get_cpu_capability();
#if defined(__x86_64__)
  if (capability == "AVX512" && __builtin_cpu_supports("avx512bw")) return avx512;
  if (capability.starts_with("AVX") && __builtin_cpu_supports("avx2") &&
      __builtin_cpu_supports("fma"))
    return avx2;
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
// Pages that were never touched cost a fault each, so ask for huge ones. The system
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
    madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
    return false;
  }
#endif
  return uintptr_t(out) % 64 == 0;
}

// at::parallel_for would need OpenMP here, and clang's is not the one that torch runs
// on. So the parallel loop is one that torch itself has compiled.
using Range = c10::function_ref<void(int64_t begin, int64_t end)>;

#ifdef SAFE_OPS_HAS_PARALLEL_FOR
void parallel_for(int64_t units, int64_t grain, Range range) {
  const auto call = [](int64_t begin, int64_t end, void* erased) {
    (*static_cast<Range*>(erased))(begin, end);
  };
  TORCH_CHECK(!torch_parallel_for(0, units, grain, call, &range),
              "safe_ops: torch could not run a parallel loop");
}
#else
// Before torch 2.10 that is TensorIterator's. It goes over a tensor with a byte for
// each unit, which is never read: the addresses tell each thread its range.
void parallel_for(int64_t units, int64_t grain, Range range) {
  static char origin;
  const at::Tensor bytes = at::from_blob(&origin, {units}, at::kByte);
  at::TensorIteratorConfig().add_const_input(bytes).build().for_each(
      [&](char** first, const int64_t*, int64_t count) {
        const int64_t begin = intptr_t(first[0]) - intptr_t(&origin);
        range(begin, begin + count);
      },
      grain);
}
#endif

void spread_range(int64_t units, int64_t unit_size, Range range) {
  const int64_t grain = ceil_div(kGrain, most(unit_size, 1));
  if (units > grain) return parallel_for(units, grain, range);
  if (units > 0) range(0, units);
}

template <class Loop, class Args>
void spread(Loop loop, const Args& args, int64_t units, int64_t unit_size) {
  spread_range(units, unit_size,
               [&](int64_t begin, int64_t end) { loop(args, begin, end); });
}

void map(const Map& m) {
  const bool stream = m.out != m.x && prepare_output(m.out, m.count * size_of(m.dtype));
  const auto range = [&](const Map& args, int64_t begin, int64_t end) {
    loops().map(args, begin, end, stream);
  };
  spread(range, m, ceil_div(m.count, kWord), kWord);
}

void pack(const Pack& p) { spread(loops().pack, p, ceil_div(p.count, kWord), kWord); }

void argmax(const Lines& l) {
  if (l.k > 1) return spread(loops().top, l, l.outer * l.inner, l.size);
  spread(loops().argmax, l, argmax_units(l), l.size * least(l.inner, kColumns));
}

// A forked child hangs if it uses threads, so this uses none where stock's ops do not.
void put(const Lines& l) {
  const bool is_large = l.outer * l.size * l.inner > kGrain;
  spread(loops().put, l, l.outer * l.k * l.inner, is_large ? 8 : 1);
}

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

void fold(const Fold& f) { spread(loops().fold, f, f.bytes(), 1); }

void plan(Norm& n) { plan_norm(n, at::get_num_threads()); }

void prepare_outputs(const Norm& n) {
  for (void* out : {n.out, n.gated})
    if (out && out != n.x && out != n.other)
      prepare_output(out, n.count() * size_of(n.dtype));
}

void norm(const Norm& n) {
  prepare_outputs(n);
  NormSchedule(loops(), n, at::get_num_threads(), spread_range).forward();
}

void norm_backward(const Norm& n) {
  prepare_outputs(n);
  NormSchedule(loops(), n, at::get_num_threads(), spread_range).backward();
}

}  // namespace

const Kernels kernels = {map,    pack, argmax, put,  pool,
                         unpool, fold, plan,   norm, norm_backward};

void bernoulli(const at::Tensor& flags, double p, std::optional<at::Generator> given) {
  TORCH_CHECK(flags.is_cpu() && flags.is_non_overlapping_and_dense() && p >= 0 &&
              p <= 1);
  auto* source = at::check_generator<at::CPUGeneratorImpl>(given);
  auto* out = reinterpret_cast<uint8_t*>(flags.mutable_data_ptr<bool>());
  const std::lock_guard lock(source->mutex_);
  at::mt19937 engine = source->engine();
  at::mt19937_data_pod data = engine.data();
  loops().draw(data.state_.data(), --data.left_, uint64_t(std::ceil(std::ldexp(p, 53))),
               out, flags.numel());
  data.next_ = data.state_.size() - data.left_++;
  engine.set_data(data);
  source->set_engine(engine);
}

const char* instruction_set() { return loops().name; }

}  // namespace safe_ops::cpu
