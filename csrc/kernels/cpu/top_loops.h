// The k largest elements of a line. Among equal values the lowest index wins, and NaN
// counts as the largest.
#pragma once

#include <algorithm>
#include <vector>

#include "loops.h"

namespace safe_ops::cpu {
namespace {

// A heap holds the best so far, with the worst of them on top. Keys are negated, so
// that a smaller pair is a better one. Few groups have anything that enters.
template <class T>
void top_of_lines(const Lines l, int64_t begin, int64_t end) {
  constexpr int kGroup = 32;
  using Key = decltype(ranking_key(T{}));
  std::vector<std::pair<Key, int64_t>> best(l.k);
  for (int64_t line = begin; line < end; ++line) {
    const int64_t outer = line / l.inner, column = line % l.inner;
    const T* x = static_cast<const T*>(l.x) + outer * l.size * l.inner + column;
    for (int64_t i = 0; i < l.k; ++i) best[i] = {-ranking_key(x[i * l.inner]), i};
    std::ranges::make_heap(best);
    for (int64_t first = l.k; first < l.size; first += kGroup) {
      Key keys[kGroup], lowest = best[0].first;
      const int count = int(least(kGroup, l.size - first));
      if (l.inner == 1) {  // The compiler vectorises this one.
        for (int i = 0; i < count; ++i) keys[i] = -ranking_key(x[first + i]);
      } else {
        for (int i = 0; i < count; ++i)
          keys[i] = -ranking_key(x[(first + i) * l.inner]);
      }
      for (int i = 0; i < count; ++i) lowest = keys[i] < lowest ? keys[i] : lowest;
      for (int i = 0; i < count && lowest < best[0].first; ++i) {
        if (keys[i] >= best[0].first) continue;
        std::ranges::pop_heap(best);
        best.back() = {keys[i], first + i};
        std::ranges::push_heap(best);
      }
    }
    for (int64_t rank = 0; rank < l.k; ++rank)
      l.index[(outer * l.k + rank) * l.inner + column] = best[rank].second;
  }
}

void top(const Lines& l, int64_t begin, int64_t end) {
  with_type(l.dtype, [&](auto type) { top_of_lines<decltype(type)>(l, begin, end); });
}

}  // namespace
}  // namespace safe_ops::cpu
