// The order of a fused norm's stages, and how threads share them. Share is called as
// spread(units, elements in a unit, range), and calls range(begin, end).
#pragma once

#include <initializer_list>

#include "loops.h"

namespace safe_ops::cpu {

// Whether each thread would get about as many of these as the others.
inline bool shares_well(int64_t units, int64_t threads) {
  return units >= 4 * threads || units % threads == 0;
}

// With several parts, each thread takes a part of the outer dimension.
inline void plan_norm(Norm& n, int64_t threads) {
  const bool is_shared = n.inner > 1 ? n.channels >= least(4 * threads, n.outer)
                                     : shares_well(n.samples, threads);
  n.parts = is_shared ? 1 : most(1, least(least(threads, n.outer), n.count() / kGrain));
  n.run_bytes = ceil_div(n.run(), 8);
}

template <class Share>
class NormSchedule {
 public:
  NormSchedule(const Loops& loops, const Norm& n, int64_t threads, Share spread)
      : loops_(loops), n_(n), threads_(threads), spread_(spread) {}

  void forward() {
    if (n_.source == Source::kSaved) return run({Stage::kActivate});
    if (!n_.trains()) return run({Stage::kFromRunning, Stage::kActivate});
    run({Stage::kGuessCenters, Stage::kSumInput, Stage::kFromSums, Stage::kActivate});
  }

  void backward() {
    if (n_.trains() && n_.out) {
      // Storing the gated gradient costs less than finding a smooth slope twice.
      if (n_.is_smooth() && !n_.gated) n_.gated = n_.out;
      run({Stage::kSumGradient, Stage::kFromGradient, Stage::kInputGradient});
    } else {
      run({Stage::kSumGradient});
    }
    if (!n_.has_parameter_gradients()) return;
    spread_(n_.channels, 8 * n_.samples * n_.parts, [&](int64_t begin, int64_t end) {
      loops_.norm(n_, Stage::kParameterGradients, {0, 0, 0, 0, begin, end});
    });
  }

 private:
  using Stages = std::initializer_list<Stage>;

  void run(Stages stages) {
    const int64_t row = n_.inner == 1 ? n_.channels : 1;
    const int64_t set = most(row, n_.group), sets = n_.samples * n_.channels / set;
    // A thread takes whole sets through every stage, while they are in its cache.
    if (n_.parts == 1 && (set == row || shares_well(sets, threads_)))
      return spread_tiles(stages, set, 1, n_.outer * n_.inner);
    for (const Stage stage : stages) {
      stage < Stage::kSumInput ? spread_tiles({stage}, n_.group, 1, 32 * n_.parts)
                               : spread_tiles({stage}, row, n_.parts,
                                              ceil_div(n_.outer, n_.parts) * n_.inner);
    }
  }

  // A unit is `width` channels of one part of one sample. Each channel costs `size`.
  void spread_tiles(Stages stages, int64_t width, int64_t parts, int64_t size) {
    const int64_t across = n_.channels / width, together = ceil_div(4096, width * size);
    spread_(n_.samples * parts * across, width * size, [&](int64_t begin, int64_t end) {
      while (begin < end) {
        const int64_t first = begin % across, part = begin / across % parts;
        const int64_t count = least(together, least(across - first, end - begin));
        const Tile tile{begin / across / parts,  part,
                        n_.outer * part / parts, n_.outer * (part + 1) / parts,
                        first * width,           (first + count) * width};
        for (const Stage stage : stages) loops_.norm(n_, stage, tile);
        begin += count;
      }
    });
  }

  const Loops& loops_;
  Norm n_;
  const int64_t threads_;
  Share spread_;
};

}  // namespace safe_ops::cpu
