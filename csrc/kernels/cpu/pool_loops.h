// Max pooling that records the winner's place, and its backward.
#pragma once

#include "loops.h"
#include "vectors.h"

namespace safe_ops::cpu {
namespace {

// One vector of windows: their best values so far, and the places of those.
template <class T>
struct Contest {
  using W = Wide<T>;
  Vec<W> best, place;

  explicit SAFE_OPS_INLINE Contest(Vec<W> first_place)
      : best(splat(-W(__builtin_inf()))), place(first_place) {}

  SAFE_OPS_INLINE void enter(Vec<W> value, Vec<W> its_place, bool relu) {
    if (relu) value = value < Vec<W>{} ? Vec<W>{} : value;
    const auto better = beats_in_pool(value, best);
    best = better ? value : best;
    place = better ? its_place : place;
  }

  // Writes the first count windows.
  SAFE_OPS_INLINE void finish(const Pool& p, int64_t at, int64_t count) {
    const W blocked = W(p.height.kernel * p.width.kernel);
    if (p.relu) place = best <= Vec<W>{} ? splat(blocked) : place;
    T* out = static_cast<T*>(p.out) + at;
    if (count == kLanes<T>) {
      store<true, false>(out, best);
      store_bytes(p.places + at, place);
    } else {
      T values[kLanes<T>];
      uint8_t places[kLanes<T>];
      store<true, false>(values, best);
      store_bytes(places, place);
      memcpy(out, values, count * sizeof(T));
      memcpy(p.places + at, places, count);
    }
  }
};

// Lane i is row[first + i * step], rectified if asked. Outside [0, size) it is -inf,
// which never wins.
template <class T>
SAFE_OPS_INLINE Vec<Wide<T>> gather(const T* row, int64_t first, int64_t step,
                                    int64_t size, bool relu) {
  using W = Wide<T>;
  W lanes[kLanes<T>];
  for (int i = 0; i < kLanes<T>; ++i) {
    const int64_t at = first + i * step;
    const bool inside = uint64_t(at) < uint64_t(size);
    const W value = inside ? widen(row[at]) : -W(__builtin_inf());
    lanes[i] = relu && inside && value < 0 ? 0 : value;
  }
  return load(lanes);
}

// Vectors run along the width. The last one steps back to overlap, where it can.
template <class T>
void pool_row(const Pool p, int64_t plane, int64_t y) {
  using W = Wide<T>;
  const Axis h = p.height, w = p.width;
  const T* x = static_cast<const T*>(p.x) + plane * h.in * w.in;
  const int64_t readable = (p.planes - plane) * h.in * w.in;
  const int64_t top = h.first_tap(y) * w.kernel;
  const int64_t count = least(kLanes<T>, w.out);
  W steps[kLanes<T>];
  for (int i = 0; i < kLanes<T>; ++i) steps[i] = W(i);
  const Vec<W> lane = load(steps), lowest = splat(-W(__builtin_inf()));

  for (int64_t next = 0; next < w.out; next += count) {
    const int64_t start = least(next, w.out - count);
    Vec<W> first_place = splat(W(top));
    if (w.position(start, 0) < 0) {
      for (int i = 0; i < kLanes<T>; ++i) steps[i] = W(top + w.first_tap(start + i));
      first_place = load(steps);
    }
    Contest<T> contest(first_place);
    for (int64_t i = 0; i < h.kernel; ++i) {
      if (!h.holds(h.position(y, i))) continue;
      const int64_t row = h.position(y, i) * w.in;
      for (int64_t j = 0; j < w.kernel; ++j) {
        const int64_t first = w.position(start, j), at = row + first;
        const Vec<W> place = splat(W(int32_t(i * w.kernel + j)));
        if (w.stride > 2 || at < 0 || at + w.stride * kLanes<T> > readable) {
          contest.enter(gather(x + row, first, w.stride, w.in, p.relu), place, false);
          continue;
        }
        // A load may run into the neighbouring row. Those lanes are then struck out.
        Vec<W> value = w.stride == 1 ? load(x + at)
                                     : evens(load(x + at), load(x + at + kLanes<T>));
        if (p.relu) value = value < Vec<W>{} ? Vec<W>{} : value;
        if (first < 0 || first + w.stride * (count - 1) >= w.in) {
          const Vec<W> offset = lane * W(w.stride);
          value = (offset >= W(-first)) & (offset < W(w.in - first)) ? value : lowest;
        }
        contest.enter(value, place, false);
      }
    }
    contest.finish(p, (plane * h.out + y) * w.out + start, count);
  }
}

// Vectors run along the channels.
template <class T>
void pool_row_channels_last(const Pool p, int64_t plane, int64_t y) {
  using W = Wide<T>;
  const Axis h = p.height, w = p.width;
  const T* x = static_cast<const T*>(p.x) + plane * h.in * w.in * p.channels;
  const int64_t count = least(kLanes<T>, p.channels);
  for (int64_t column = 0; column < w.out; ++column) {
    const T* taps[kMostPlaces];
    W places[kMostPlaces];
    int64_t tap_count = 0;
    for (int64_t i = 0; i < h.kernel; ++i) {
      for (int64_t j = 0; j < w.kernel; ++j) {
        const int64_t row = h.position(y, i), at = w.position(column, j);
        if (!h.holds(row) || !w.holds(at)) continue;
        taps[tap_count] = x + (row * w.in + at) * p.channels;
        places[tap_count++] = W(i * w.kernel + j);
      }
    }
    const W first_place = W(h.first_tap(y) * w.kernel + w.first_tap(column));
    const int64_t pixel = ((plane * h.out + y) * w.out + column) * p.channels;
    for (int64_t next = 0; next < p.channels; next += count) {
      const int64_t start = least(next, p.channels - count);
      Contest<T> contest(splat(first_place));
      for (int64_t t = 0; t < tap_count; ++t) {
        const auto value = count == kLanes<T> ? load(taps[t] + start)
                                              : gather(taps[t], 0, 1, count, false);
        contest.enter(value, splat(places[t]), p.relu);
      }
      contest.finish(p, pixel + start, count);
    }
  }
}

void pool(const Pool& p, int64_t begin, int64_t end) {
  with_type(p.dtype, [&](auto type) {
    using T = decltype(type);
    const auto row = p.channels == 1 ? pool_row<T> : pool_row_channels_last<T>;
    for (int64_t unit = begin; unit < end; ++unit)
      row(p, unit / p.height.out, unit % p.height.out);
  });
}

// Sums in the output's order and rounds each sum to T, as stock does on the CPU.
template <class T, bool kChannelsLast>
void unpool_planes(const Pool p, int64_t begin, int64_t end) {
  const Axis h = p.height, w = p.width;
  const int64_t channels = kChannelsLast ? p.channels : 1, window = h.kernel * w.kernel;
  int64_t down[kMostPlaces], across[kMostPlaces];
  for (int64_t place = 0; place < kMostPlaces; ++place) {
    // A place outside the window lands above the input, and fails the bounds check.
    down[place] = place < window ? place / w.kernel * h.dilation : INT64_MIN / 2;
    across[place] = place < window ? place % w.kernel * w.dilation : 0;
  }
  const int64_t row_size = w.in * channels;
  for (int64_t plane = begin; plane < end; ++plane) {
    T* out = static_cast<T*>(p.out) + plane * h.in * row_size;
    const int64_t first = plane * h.out * w.out * channels;
    const T* grad = static_cast<const T*>(p.x) + first;
    const uint8_t* places = p.places + first;
    int64_t cleared = 0;
    const auto clear_to =
        [&](int64_t rows) {  // Just ahead of the sums, while in cache.
          if (rows <= cleared) return;
          memset(static_cast<void*>(out + cleared * row_size), 0,
                 (rows - cleared) * row_size * sizeof(T));
          cleared = rows;
        };
    for (int64_t y = 0; y < h.out; ++y) {
      clear_to(least(h.in, h.position(y, h.kernel - 1) + 1));
      const int64_t top = h.position(y, 0);
      for (int64_t column = 0; column < w.out; ++column) {
        const int64_t left = w.position(column, 0);
        for (int64_t c = 0; c < channels; ++c, ++grad, ++places) {
          const int64_t row = top + down[*places], at = left + across[*places];
          if (!h.holds(row) || !w.holds(at)) continue;
          T& sum = out[row * row_size + at * channels + c];
          narrow(widen(sum) + widen(*grad), sum);
        }
      }
    }
    clear_to(h.in);
  }
}

void unpool(const Pool& p, int64_t begin, int64_t end) {
  with_type(p.dtype, [&](auto type) {
    using T = decltype(type);
    (p.channels == 1 ? unpool_planes<T, false> : unpool_planes<T, true>)(p, begin, end);
  });
}

void fold(const Fold& args, int64_t begin, int64_t end) {
  const Fold f = args;  // A byte store could alias the caller's copy.
  const uint8_t low = uint8_t((1 << f.bits) - 1);
  for (int shift = 0; shift < 8; shift += int(f.bits)) {
    const int64_t first = shift / f.bits * f.bytes(),
                  stop = least(end, f.count - first);
    for (int64_t i = begin; f.unfolds && i < stop; ++i)
      f.places[first + i] = f.packed[i] >> shift & low;
    for (int64_t i = begin; !f.unfolds && i < stop; ++i)
      f.packed[i] = uint8_t((shift ? f.packed[i] : 0) | f.places[first + i] << shift);
  }
}

}  // namespace
}  // namespace safe_ops::cpu
