// Runs one target's kernels on buffers sent over a pipe, so that a test can drive them
// under a sanitizer or an emulator. Each buffer is allocated at exactly its size.
#include <cstdio>
#include <cstdlib>
#include <vector>

#ifdef SAFE_OPS_ISA
#include "kernels/cpu/loops.cpp"
#include "kernels/cpu/norm_schedule.h"
#else
#include "host_grid.h"
#endif

namespace {
using namespace safe_ops;

#ifdef SAFE_OPS_ISA
const cpu::Loops& loops = cpu::SAFE_OPS_ISA;

// In three uneven ranges, as threads would split the work.
template <class Loop, class Args, class... Extra>
void split(Loop loop, const Args& args, int64_t units, Extra... extra) {
  const int64_t cuts[] = {0, units / 4, units * 2 / 3, units};
  for (int i = 2; i >= 0; --i)
    if (cuts[i] < cuts[i + 1]) loop(args, cuts[i], cuts[i + 1], extra...);
}

const auto spread = [](int64_t units, int64_t, auto range) {
  split([&](int, int64_t begin, int64_t end) { range(begin, end); }, 0, units);
};

const Kernels kernels = {
    [](const Map& m) {
      const bool stream = m.out != m.x && uintptr_t(m.out) % 64 == 0;
      split(loops.map, m, ceil_div(m.count, cpu::kWord), stream);
    },
    [](const Pack& p) { split(loops.pack, p, ceil_div(p.count, cpu::kWord)); },
    [](const Lines& l) {
      if (l.k > 1) return split(loops.top, l, l.outer * l.inner);
      split(loops.argmax, l, cpu::argmax_units(l));
    },
    [](const Lines& l) { split(loops.put, l, l.outer * l.k * l.inner); },
    [](const Pool& p) { split(loops.pool, p, cpu::pool_units(p)); },
    [](const Pool& p) { split(loops.unpool, p, p.planes); },
    [](const Fold& f) { split(loops.fold, f, f.bytes()); },
    [](Norm& n) {
      cpu::plan_norm(n, 3);  // Small tensors are to be split too.
      n.parts =
          n.inner > 1 && n.channels > 3 ? 1 : least(n.outer, n.samples == 3 ? 1 : 3);
    },
    [](const Norm& n) { cpu::NormSchedule(loops, n, 3, spread).forward(); },
    [](const Norm& n) { cpu::NormSchedule(loops, n, 3, spread).backward(); }};
#else
const Kernels kernels = cuda::Launcher<HostGrid>::kernels;
#endif

void receive(void* to, int64_t bytes) {
  if (bytes && fread(to, bytes, 1, stdin) != 1) exit(0);
}

int64_t number() {
  int64_t value;
  receive(&value, sizeof(value));
  return value;
}

template <class... Fs>
void print_names(FormulaList<Fs...>) {
  (printf("%s ", Fs::kName), ...);
}

struct Buffer {
  void* block;
  char* data;
  int64_t bytes;
};

}  // namespace

int main() {
  // The names of the formulas, in the order of their codes.
  print_names(Formulas{});
  puts("");
  fflush(stdout);
  for (;;) {
    union {
      Map map;
      Pack pack;
      Lines lines;
      Pool pool;
      Fold fold;
      Norm norm;
    } args;
    const int64_t kernel = number();
    receive(&args, number());
    std::vector<Buffer> buffers(number());
    for (Buffer& buffer : buffers) {
      const int64_t skew = number();
      buffer.bytes = number();
      if (posix_memalign(&buffer.block, 64, skew + buffer.bytes)) return 1;
      buffer.data = static_cast<char*>(buffer.block) + skew;
      receive(buffer.data, buffer.bytes);
      for (int64_t fields = number(); fields > 0; --fields)
        memcpy(reinterpret_cast<char*>(&args) + number(), &buffer.data, sizeof(char*));
    }
    if (kernel == 0) kernels.map(args.map);
    if (kernel == 1) kernels.pack(args.pack);
    if (kernel == 2) kernels.argmax(args.lines);
    if (kernel == 3) kernels.put(args.lines);
    if (kernel == 4) kernels.pool(args.pool);
    if (kernel == 5) kernels.unpool(args.pool);
    if (kernel == 6) kernels.fold(args.fold);
    if (kernel >= 7) {
      kernels.plan_norm(args.norm);
      std::vector<double> scratch(args.norm.scratch_size(), NAN);
      args.norm.scratch = scratch.data();
      (kernel == 7 ? kernels.norm : kernels.norm_backward)(args.norm);
    }
    for (const Buffer& buffer : buffers) {
      fwrite(buffer.data, 1, buffer.bytes, stdout);
      free(buffer.block);
    }
    fflush(stdout);
  }
}
