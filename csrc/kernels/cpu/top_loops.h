// The k largest elements of a line. Among equal values the lowest index wins, and NaN
// counts as the largest.
#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "loops.h"

namespace safe_ops::cpu {
namespace {

constexpr int kShort = 512, kFew = 32;

// Each pass takes one winner out of a short line. They vectorise, and none branches.
template <class T, class Key = decltype(ranking_key(T{}))>
void top_by_passes(const T* x, int count, int64_t step, int64_t k, int64_t* index) {
  constexpr Key kTaken = -std::numeric_limits<Key>::max();
  alignas(64) Key keys[kShort];
  for (int i = 0; i < count; ++i) keys[i] = ranking_key(x[i * step]);
  for (int64_t rank = 0; rank < k; ++rank) {
    Key best = kTaken, at = kShort;
    for (int i = 0; i < count; ++i) best = keys[i] > best ? keys[i] : best;
    for (int i = 0; i < count; ++i)
      at = std::min(Key(keys[i] == best ? i : kShort), at);
    index[rank * step] = at, keys[at] = kTaken;
  }
}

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
    int64_t* index = l.index + outer * l.k * l.inner + column;
    if (l.size <= kShort && l.k <= kFew) {
      l.inner == 1 ? top_by_passes(x, int(l.size), 1, l.k, index)
                   : top_by_passes(x, int(l.size), l.inner, l.k, index);
      continue;
    }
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
    for (int64_t i = 0; i < l.k; ++i) index[i * l.inner] = best[i].second;
  }
}

void top(const Lines& l, int64_t begin, int64_t end) {
  with_type(l.dtype, [&](auto type) { top_of_lines<decltype(type)>(l, begin, end); });
}

}  // namespace
}  // namespace safe_ops::cpu
