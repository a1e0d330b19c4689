// The order of the fused batch norm's stages, and how threads share them. Spread is
// called as spread(units, elements in a unit, range), and calls range(begin, end).
#pragma once

#include <initializer_list>

#include "loops.h"

namespace safe_ops::cpu {

// With one part, a thread takes whole channels through every stage, while they are in
// its cache. Otherwise it takes a part of the batch, and waits for the others.
inline int64_t norm_parts(const Norm& n, int64_t threads) {
  if (n.inner > 1 && (n.channels >= 4 * threads || n.channels >= n.outer)) return 1;
  return most(1, least(least(threads, n.outer), n.count() / kGrain));
}

template <class Spread>
void run_stages(const Loops& loops, const Norm& n, std::initializer_list<Stage> stages,
                Spread spread) {
  if (n.parts == 1 && n.inner > 1) {
    const int64_t size = n.outer * n.inner, together = ceil_div(4096, size);
    return spread(n.channels, size, [&](int64_t begin, int64_t end) {
      for (int64_t c = begin; c < end; c += together)
        for (const Stage stage : stages)
          loops.norm(n, stage, {0, 0, n.outer, c, least(c + together, end)});
    });
  }
  for (const Stage stage : stages) {
    if (stage < Stage::kSumInput) {
      spread(n.channels, 32 * n.parts, [&](int64_t begin, int64_t end) {
        loops.norm(n, stage, {0, 0, n.outer, begin, end});
      });
      continue;
    }
    spread(n.parts, kGrain, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        const int64_t first = n.outer * part / n.parts;
        loops.norm(n, stage,
                   {part, first, n.outer * (part + 1) / n.parts, 0, n.channels});
      }
    });
  }
}

template <class Spread>
void run_norm(const Loops& loops, const Norm& n, Spread spread) {
  if (n.source == Source::kSaved)
    return run_stages(loops, n, {Stage::kActivate}, spread);
  if (!n.trains())
    return run_stages(loops, n, {Stage::kFromRunning, Stage::kActivate}, spread);
  run_stages(
      loops, n,
      {Stage::kGuessCenters, Stage::kSumInput, Stage::kFromSums, Stage::kActivate},
      spread);
}

template <class Spread>
void run_norm_backward(const Loops& loops, Norm n, Spread spread) {
  if (!n.trains() || !n.out)
    return run_stages(loops, n, {Stage::kSumGradient, Stage::kFromGradient}, spread);
  // Storing the gated gradient costs less than finding a smooth slope twice.
  if (is_smooth(n.act) && !n.gated) n.gated = n.out;
  run_stages(loops, n,
             {Stage::kSumGradient, Stage::kFromGradient, Stage::kInputGradient},
             spread);
}

}  // namespace safe_ops::cpu
