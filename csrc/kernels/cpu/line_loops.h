// argmax and put along one dimension.
#pragma once

#include "loops.h"
#include "vectors.h"

namespace safe_ops::cpu {
namespace {

// A contiguous line. Whole runs that hold nothing better are passed over as vectors.
template <class T>
int64_t argmax_of_row(const T* x, int64_t size) {
  constexpr int kRun = 2 * kLanes<T>;
  Wide<T> best = widen(x[0]);
  int64_t winner = 0;
  for (int64_t start = 0; start < size && best == best; start += kRun) {
    if (start + kRun <= size) {
      const auto bound = splat(best);
      const auto low = load(x + start), high = load(x + start + kLanes<T>);
      if (!to_bits(!((low <= bound) & (high <= bound)))) continue;
    }
    for (int64_t i = start; i < least(start + kRun, size); ++i) {
      const Wide<T> value = widen(x[i]);
      const bool better = beats_in_argmax(value, best);
      winner = better ? i : winner;
      best = better ? value : best;
    }
  }
  return winner;
}

// Neighbouring strided lines, side by side, which the compiler vectorises.
template <class Index, class T>
void argmax_of_columns(const T* x, int64_t size, int64_t inner, int64_t columns,
                       int64_t* index) {
  Wide<T> best[kColumns];
  Index winner[kColumns] = {};
  for (int64_t c = 0; c < columns; ++c) best[c] = widen(x[c]);
  for (Index i = 1; i < size; ++i) {
    x += inner;
    for (int64_t c = 0; c < columns; ++c) {
      const Wide<T> value = widen(x[c]);
      const bool better = beats_in_argmax(value, best[c]);
      winner[c] = better ? i : winner[c];
      best[c] = better ? value : best[c];
    }
  }
  for (int64_t c = 0; c < columns; ++c) index[c] = winner[c];
}

void argmax(const Lines& l, int64_t begin, int64_t end) {
  with_type(l.dtype, [&](auto type) {
    const auto* x = static_cast<const decltype(type)*>(l.x);
    const int64_t groups = ceil_div(l.inner, kColumns);
    for (int64_t unit = begin; unit < end; ++unit) {
      if (l.inner == 1) {
        l.index[unit] = argmax_of_row(x + unit * l.size, l.size);
        continue;
      }
      const int64_t outer = unit / groups, first = unit % groups * kColumns;
      const auto* from = x + outer * l.size * l.inner + first;
      const int64_t columns = least(kColumns, l.inner - first);
      int64_t* index = l.index + outer * l.inner + first;
      if (l.size <= INT32_MAX) {
        argmax_of_columns<int32_t>(from, l.size, l.inner, columns, index);
      } else {
        argmax_of_columns<int64_t>(from, l.size, l.inner, columns, index);
      }
    }
  });
}

void put(const Lines& l, int64_t begin, int64_t end) {
  with_type(l.dtype, [&](auto type) {
    const Lines own = l;  // A store could alias the caller's copy.
    for (int64_t entry = begin; entry < end; ++entry)
      put_entry<decltype(type)>(own, entry);
  });
}

}  // namespace
}  // namespace safe_ops::cpu
