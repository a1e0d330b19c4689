// The passes of a fused norm, over one tile of the tensor.
#pragma once

#include "loops.h"
#include "norm_curves.h"
#include "vector_math.h"

namespace safe_ops::cpu {
namespace {

// Copies fewer than 16 elements, with no call and no loop.
template <class T>
SAFE_OPS_INLINE void copy_few(T* to, const T* from, int count) {
#pragma GCC unroll 4
  for (int size = 8; size > 0; size /= 2) {
    if (!(count & size)) continue;
    memcpy(to, from, size * sizeof(T));
    to += size, from += size;
  }
}

// Takes a pass through groups of neighbouring elements. A group fills a cache line with
// floats, and whole bytes of the mask.
template <class P, template <class> class C, class T>
class Walker {
  using W = Wide<T>;
  using V = Vec<W>;
  using Math = VectorMath<W>;
  static constexpr int kStep = kLanes<T>;
  static constexpr int kWidth = kStep == 1 ? 8 : 64 / sizeof(W),
                       kVectors = kWidth / kStep;
  // Float sums take about this many terms before they are added up in double.
  static constexpr int64_t kTerms = 32;
  static constexpr int64_t kRows = 8;

 public:
  // Channels-first: one channel at a time.
  static __attribute__((noinline)) void planes(const Norm& args, const Tile& tile) {
    const Norm n = args;  // A store could alias the caller's copy.
    Walker w(n);
    const int64_t whole = n.inner / kWidth * kWidth, run_bytes = n.run_bytes;
    for (int64_t c = tile.first_channel; c < tile.end_channel; ++c) {
      const auto f =
          factors_for(n, tile.sample, [&](const W* row) { return splat(row[c]); });
      for (auto& each : w.factors_) each = f;
      double totals[2][kWidth] = {};
      int64_t terms = 0;
      for (int64_t outer = tile.first; outer < tile.end; ++outer) {
        const int64_t run = (tile.sample * n.outer + outer) * n.channels + c;
        const int64_t at = run * n.inner, byte = run * run_bytes;
        for (int64_t i = 0; i < whole;) {
          const int64_t end = P::kSums ? least(whole, i + kTerms * kWidth) : whole;
          terms += end - i;
          for (; i < end; i += kWidth)
            w.template group<true>(at + i, byte + (i >> 3), kWidth);
          if (terms >= kTerms * kWidth) w.flush(totals[0], totals[1]), terms = 0;
        }
        if (whole == n.inner) continue;
        w.template group<false>(at + whole, byte + whole / 8, int(n.inner - whole));
        if ((terms += kWidth) >= kTerms * kWidth)
          w.flush(totals[0], totals[1]), terms = 0;
      }
      if constexpr (!P::kSums) continue;
      w.flush(totals[0], totals[1]);
      for (int k = 0; k < 2; ++k) {
#pragma GCC unroll 4
        for (int half = kWidth / 2; half > 0; half /= 2)
          for (int i = 0; i < half; ++i) totals[k][i] += totals[k][i + half];
        n.sums(tile.sample, tile.part)[k * n.pitch() + c] = totals[k][0];
      }
    }
  }

  // Channels-last: a group's factors and sums stay in registers over several rows.
  static __attribute__((noinline)) void rows(const Norm& args, const Tile& tile) {
    const Norm n = args;
    Walker w(n);
    const int64_t channels = n.channels, run_bytes = n.run_bytes, pitch = n.pitch();
    double* sums = n.sums(tile.sample, tile.part);
    const int64_t before = tile.sample * n.outer;
    if constexpr (P::kSums) memset(sums, 0, 2 * pitch * sizeof(double));
    for (int64_t first = before + tile.first; first < before + tile.end;
         first += kRows) {
      const int64_t end = least(first + kRows, before + tile.end);
      for (int64_t c = 0; c < channels; c += kWidth) {
        const int width = int(least(kWidth, channels - c));
        // Each row of factors is followed by others, but a short one by too few.
        const bool is_safe = width == kWidth || 2 * channels >= kWidth;
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          w.factors_[v] = factors_for(n, tile.sample, [&](const W* row) {
            W spare[kWidth];
            return load((is_safe ? row + c : padded(spare, row + c, width)) +
                        v * kStep);
          });
        }
        int64_t at = first * channels + c, byte = first * run_bytes + (c >> 3);
        if (width == kWidth) {
          for (int64_t r = first; r < end; ++r, at += channels, byte += run_bytes) {
            w.prefetch(at + kRows * channels);
            w.template group<true>(at, byte, kWidth);
          }
        } else {
          for (int64_t r = first; r < end; ++r, at += channels, byte += run_bytes) {
            w.prefetch(at + kRows * channels);
            w.template group<false>(at, byte, width);
          }
        }
        w.flush(sums + c, sums + pitch + c);
      }
    }
  }

 private:
  SAFE_OPS_INLINE explicit Walker(const Norm& n)
      : pass_(n), curve_(n.act), count_(n.count()) {}

  // The factors that the pass uses, each fetched by load(pointer to its row).
  template <class Load>
  static SAFE_OPS_INLINE Factors<V> factors_for(const Norm& n, int64_t sample,
                                                Load load) {
    Factors<V> f{load(n.row<W>(sample, kCenter))};
    if constexpr (P::kWritesOut)
      f.scale = load(n.row<W>(sample, kScale)),
      f.offset = load(n.row<W>(sample, kOffset));
    if constexpr (P::kReadsFactors)
      f.shift = load(n.factors<W>(sample, 0)), f.tilt = load(n.factors<W>(sample, 1));
    return f;
  }

  template <class E>
  static __attribute__((noinline)) const E* padded(E* spare, const E* from, int width) {
    for (int i = 0; i < kWidth; ++i) spare[i] = i < width ? from[i] : E{};
    return spare;
  }

  // The hardware does not foresee a walk down columns.
  SAFE_OPS_INLINE void prefetch(int64_t at) const {
    const auto fetch = [&](const void* tensor) {
      __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(tensor) + at * sizeof(T)));
    };
    fetch(pass_.x);
    if (P::kReadsOther && pass_.other) fetch(pass_.other);
    if (P::kWritesOut && pass_.out) fetch(pass_.out);
  }

  // A group that is not whole reads on into its neighbour, and ignores what it finds.
  template <bool kWhole>
  SAFE_OPS_INLINE void group(int64_t at, int64_t byte, int width) {
    T spare[4][kWidth];
    const bool has_other = P::kReadsOther && pass_.other;
    const bool has_out = P::kWritesOut && pass_.out;
    const bool has_gated = P::kWritesGated && pass_.gated;
    const T* x = static_cast<const T*>(pass_.x) + at;
    const T* other = has_other ? static_cast<const T*>(pass_.other) + at : x;
    if (!kWhole && __builtin_expect(at + kWidth > count_, false))
      x = padded(spare[0], x, width), other = padded(spare[1], other, width);
    const uint32_t valid = (1u << width) - 1;
    uint32_t bits = 0;
    if (P::kReadsMask && pass_.mask)
      bits = pass_.mask[byte] | (width > 8 ? pass_.mask[byte + 1] << 8 : 0);

#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const int i = v * kStep;
      Cell<V> e{load(x + i)};
      if (has_other) e.other = load(other + i);
      if (P::kReadsMask && pass_.mask) e.bit = from_bits<W>(bits >> i);
      pass_.apply(curve_, e, factors_[v]);
      if (has_out)
        store<false, false>((kWhole ? static_cast<T*>(pass_.out) + at : spare[2]) + i,
                            e.out);
      if (has_gated) {
        store<false, false>((kWhole ? static_cast<T*>(pass_.gated) + at : spare[3]) + i,
                            e.gated);
      }
      if (P::kWritesMask && pass_.mask) bits |= uint32_t(to_bits(e.bit)) << i;
      if constexpr (!P::kSums) continue;
      if constexpr (!kWhole) {
        const auto is_valid = from_bits<W>(valid >> i);
        e.gated = is_valid ? e.gated : V{};
        e.centered = is_valid ? e.centered : V{};
      }
      first_[v] += e.gated;
      second_[v] = Math::fma(e.gated, e.centered, second_[v]);
    }

    if (!kWhole && has_out) copy_few(static_cast<T*>(pass_.out) + at, spare[2], width);
    if (!kWhole && has_gated)
      copy_few(static_cast<T*>(pass_.gated) + at, spare[3], width);
    if (P::kWritesMask && pass_.mask) {
      pass_.mask[byte] = uint8_t(bits & valid);
      if (width > 8) pass_.mask[byte + 1] = uint8_t((bits & valid) >> 8);
    }
  }

  SAFE_OPS_INLINE void flush(double* first, double* second) {
    if constexpr (!P::kSums) return;
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      add_to(first + v * kStep, first_[v]);
      add_to(second + v * kStep, second_[v]);
      first_[v] = second_[v] = V{};
    }
  }

  static SAFE_OPS_INLINE void add_to(double* totals, V sums) {
    W lanes[kStep];
    memcpy(lanes, &sums, sizeof(sums));
#pragma GCC unroll 1
    for (int i = 0; i < kStep; ++i) totals[i] += lanes[i];
  }

  const P pass_;
  const C<Math> curve_;
  const int64_t count_;
  Factors<V> factors_[kVectors];
  V first_[kVectors] = {}, second_[kVectors] = {};
};

template <class P, class T, template <class> class C = AnyMasked>
void walk(const Norm& n, const Tile& tile) {
  using Chosen = Walker<P, C, T>;
  n.inner == 1 ? Chosen::rows(n, tile) : Chosen::planes(n, tile);
}

template <class P, class T>
void walk_curve(const Norm& n, const Tile& tile) {
  if (n.act.formula == Formulas::code<Silu>()) return walk<P, T, OnlySilu>(n, tile);
  n.is_smooth() ? walk<P, T, AnySmooth>(n, tile) : walk<P, T>(n, tile);
}

template <class T>
void settle(const Norm& args, Stage stage, const Tile& tile) {
  using W = Wide<T>;
  const Norm n = args;
  const int64_t sample = tile.sample;
  for (int64_t first = tile.first_channel; first < tile.end_channel; first += n.group) {
    const bool is_backward = stage == Stage::kFromGradient;
    double sum = 0, moment = 0;
    for (int64_t c = first;
         c < first + n.group && (is_backward || stage == Stage::kFromSums); ++c) {
      const double factor = is_backward ? n.row<W>(sample, kScale)[c] : 1;
      for (int64_t part = 0; part < n.parts; ++part) {
        sum += factor * n.sums(sample, part)[c];
        moment += factor * n.sums(sample, part)[n.pitch() + c];
      }
    }
    for (int64_t c = first; c < first + n.group; ++c) {
      const Channel<T> channel{n, sample, c};
      if (stage == Stage::kGuessCenters)
        channel.saved(kCenter) = channel.guess_center(first);
      if (stage == Stage::kFromRunning) channel.from_running(true);
      if (stage == Stage::kFromSums)
        channel.from_sums(channel.saved(kCenter), sum, moment, true);
      if (is_backward)
        channel.from_gradient(sum, moment, n.factors<W>(sample, 0)[c],
                              n.factors<W>(sample, 1)[c]);
    }
  }
}

template <class T>
void parameter_gradients(const Norm& n, const Tile& tile) {
  for (int64_t c = tile.first_channel; c < tile.end_channel; ++c) {
    double of_weight = 0, of_bias = 0;
    for (int64_t sample = 0; sample < n.samples; ++sample) {
      for (int64_t part = 0; part < n.parts; ++part) {
        const double* sums = n.sums(sample, part) + c;
        of_weight += Channel<T>{n, sample, c}.for_weight(sums[0], sums[n.pitch()]);
        of_bias += sums[0];
      }
    }
    Channel<T>{n, 0, c}.write_gradients(of_weight, of_bias);
  }
}

void norm(const Norm& n, Stage stage, const Tile& tile) {
  with_type(n.dtype, [&](auto type) {
    using T = decltype(type);
    switch (stage) {
      case Stage::kSumInput:
        return walk<SumInput, T>(n, tile);
      case Stage::kActivate:
        return walk_curve<Activate, T>(n, tile);
      case Stage::kSumGradient:
        return walk_curve<SumGradient, T>(n, tile);
      case Stage::kInputGradient:  // A smooth slope has been applied, and stored.
        return walk<InputGradient, T>(n, tile);
      case Stage::kParameterGradients:
        return parameter_gradients<T>(n, tile);
      default:
        return settle<T>(n, stage, tile);
    }
  });
}

}  // namespace
}  // namespace safe_ops::cpu
