// Batch norm fused with an activation: its arguments, and the arithmetic that the CPU
// loops and the CUDA threads share. docs/architecture.md gives the method.
#pragma once

#include "scalars.h"

#ifndef __CUDACC_RTC__
#include <math.h>
#endif

namespace safe_ops {

enum class Act : int32_t { kNone, kRelu, kRelu6, kLeakyRelu, kSilu, kHardswish };

// Whether the slope takes more than two values, so that no mask can hold it.
SAFE_OPS_INLINE bool is_smooth(Act act) { return act >= Act::kSilu; }

// Where the mean and the variance come from. kSaved repeats an earlier forward.
enum class Source : int32_t { kBatch, kRunning, kSaved };

// The rows of Norm::statistics. With d = x - center, the normalised input is
// (d - remainder) * invstd, and the activation's input is d * scale + offset.
enum Statistic { kCenter, kScale, kOffset, kInvstd, kRemainder, kStatistics };

// x is [outer, channels, inner], and inner is 1 if the layout is channels-last. A run
// is one plane, or one row if inner is 1. In a mask, each run starts a new byte.
//
// Forward: out = act(norm(x) + other), and mask notes where the slope is 1. It writes
// statistics, and updates mean and var if the source is the batch.
// Backward: other is the gradient of the output, and out, which may be other, gets that
// of x. gated gets that of the activation's input. The slope is read from mask if there
// is one, and is otherwise found again from x.
struct Norm {
  DType dtype;
  Act act;
  Source source;
  int32_t has_narrow_parameters;  // Of x's type, and not of the type of arithmetic.
  int64_t outer, channels, inner;
  int64_t parts;  // Into how many shares each channel's sums are split.
  double slope, momentum, eps;
  const void* x;
  void* statistics;
  double* scratch;
  // Any of these may be null.
  const void *other, *weight, *bias;
  void *mean, *var, *out, *gated, *grad_weight, *grad_bias;
  uint8_t* mask;

  SAFE_OPS_INLINE bool trains() const { return source == Source::kBatch; }
  SAFE_OPS_INLINE int64_t count() const { return outer * channels * inner; }
  SAFE_OPS_INLINE int64_t run() const { return inner == 1 ? channels : inner; }
  SAFE_OPS_INLINE int64_t run_bytes() const { return ceil_div(run(), 8); }
  SAFE_OPS_INLINE int64_t mask_bytes() const { return count() / run() * run_bytes(); }

  // Scratch holds two rows of sums for each part, and then backward's two rows of
  // factors. The parts are a page apart, or one core would prefetch another's lines.
  SAFE_OPS_INLINE int64_t pitch() const { return ceil_div(channels, 16) * 16; }
  SAFE_OPS_INLINE double* sums(int64_t part) const {
    return scratch + part * (2 * pitch() + 512);
  }
  SAFE_OPS_INLINE int64_t scratch_size() const {
    return (parts + 1) * (2 * pitch() + 512);
  }
  template <class W>
  SAFE_OPS_INLINE W* factors(int row) const {
    return reinterpret_cast<W*>(sums(parts) + row * pitch());
  }
  template <class W>
  SAFE_OPS_INLINE W* row(Statistic statistic) const {
    return static_cast<W*>(statistics) + statistic * channels;
  }
};

// The steps that take one channel at a time, between the passes over x.
template <class T>
struct Channel {
  using W = Wide<T>;
  const Norm& n;
  int64_t c;

  // Squares are summed about this, or a large mean would cancel the variance. It is the
  // median of three samples, so that one outlier does no harm.
  SAFE_OPS_INLINE W guess_center() const {
    const W a = sample(0.17), b = sample(0.43), other = sample(0.79);
    const W low = a < b ? a : b, high = a < b ? b : a;
    return other < low ? low : other > high ? high : other;
  }

  SAFE_OPS_INLINE void from_sums(double guess, double sum, double squares) const {
    const double count = double(n.outer * n.inner), shift = sum / count;
    const double spread = squares / count - shift * shift;
    const double var = spread < 0 ? 0 : spread;
    const W center = W(guess + shift);
    settle(center, guess - center + shift, var);
    update(n.mean, guess + shift);
    update(n.var, var * count / (count - 1));
  }

  SAFE_OPS_INLINE void from_running() const { settle(read(n.mean), 0, read(n.var)); }

  // Given the sums of the gated gradient, and of that times x - center.
  SAFE_OPS_INLINE void from_gradient(double sum, double moment) const {
    const double count = double(n.outer * n.inner);
    const double invstd = n.row<W>(kInvstd)[c], remainder = n.row<W>(kRemainder)[c];
    const double for_weight = (moment - remainder * sum) * invstd;
    const double tilt = for_weight * invstd / count;
    n.factors<W>(0)[c] = W(remainder * tilt - sum / count);
    n.factors<W>(1)[c] = W(-tilt);
    if (n.grad_weight) write(n.grad_weight, for_weight);
    if (n.grad_bias) write(n.grad_bias, sum);
  }

 private:
  SAFE_OPS_INLINE W sample(double at) const {
    const int64_t outer = int64_t(at * n.outer), inner = int64_t(at * n.inner);
    return widen(
        static_cast<const T*>(n.x)[(outer * n.channels + c) * n.inner + inner]);
  }
  SAFE_OPS_INLINE W read(const void* from) const {
    return n.has_narrow_parameters ? widen(static_cast<const T*>(from)[c])
                                   : static_cast<const W*>(from)[c];
  }
  SAFE_OPS_INLINE void write(void* to, double value) const {
    if (n.has_narrow_parameters) return narrow(W(value), static_cast<T*>(to)[c]);
    static_cast<W*>(to)[c] = W(value);
  }
  SAFE_OPS_INLINE void update(void* running, double value) const {
    if (running) write(running, n.momentum * value + (1 - n.momentum) * read(running));
  }
  SAFE_OPS_INLINE void settle(W center, double remainder, double var) const {
    const double invstd = 1 / sqrt(var + n.eps);
    const double scale = n.weight ? invstd * read(n.weight) : invstd;
    n.row<W>(kCenter)[c] = center;
    n.row<W>(kScale)[c] = W(scale);
    n.row<W>(kOffset)[c] = W((n.bias ? read(n.bias) : 0) - remainder * scale);
    n.row<W>(kInvstd)[c] = W(invstd);
    n.row<W>(kRemainder)[c] = W(remainder);
  }
};

// What a pass knows of a channel. The last two are Norm::factors().
template <class V>
struct Factors {
  V center, scale, offset, shift, tilt;
};

// What a pass reads and leaves of one element, or of a vector of them. A pass that sums
// adds up gated, and gated * centered.
template <class V>
struct Cell {
  V x, other, centered, gated, out;
  decltype(V{} > V{}) bit;
};

// The activation. Math has a value type V, with splat(), fma() and exp(). The CPU
// compiles a loop for each kind, and a GPU chooses as it runs.
enum class Kind { kPiecewise, kSilu, kHardswish, kAny };

template <class M, Kind kKind>
struct Curve {
  using Math = M;
  using V = typename M::V;

  SAFE_OPS_INLINE explicit Curve(const Norm& n)
      : act_(n.act),
        // No comparison with NaN holds, so that stands for no bound.
        low_(M::splat(n.act == Act::kNone ? bit_cast<float>(0x7fc00000u) : 0)),
        high_(M::splat(n.act == Act::kRelu6 ? 6 : bit_cast<float>(0x7fc00000u))),
        slope_(M::splat(n.slope)) {}

  // As in stock, a NaN passes every activation but the leaky one.
  SAFE_OPS_INLINE auto passes(V z) const {
    if (act_ == Act::kLeakyRelu) return decltype(z > z)(z > low_);
    return decltype(z > z)(!((z <= low_) | (z >= high_)));
  }

  SAFE_OPS_INLINE V value(V z) const {
    const V zero{}, one = M::splat(1);
    if (is(Kind::kSilu, Act::kSilu)) return z / (one + M::exp(-z));
    if (is(Kind::kHardswish, Act::kHardswish))
      return z * clamp((z + M::splat(3)) * M::splat(1.0 / 6), zero, one);
    if (act_ == Act::kLeakyRelu) return z > zero ? z : z * slope_;
    return clamp(z, low_, high_);
  }

  template <class Bit>
  SAFE_OPS_INLINE V gate(V grad, V z, Bit bit) const {
    const V zero{}, one = M::splat(1), three = M::splat(3);
    if (is(Kind::kSilu, Act::kSilu)) {
      const V sigmoid = one / (one + M::exp(-z));
      return grad * sigmoid * M::fma(z, one - sigmoid, one);
    }
    if (is(Kind::kHardswish, Act::kHardswish)) {
      const V between = grad * M::fma(z, M::splat(1.0 / 3), M::splat(0.5));
      return z <= -three ? zero : z >= three ? grad : between;
    }
    if (act_ == Act::kLeakyRelu) return bit ? grad : grad * slope_;
    return bit ? grad : zero;
  }

 private:
  SAFE_OPS_INLINE bool is(Kind kind, Act act) const {
    return kKind == Kind::kAny ? act_ == act : kKind == kind;
  }
  static SAFE_OPS_INLINE V clamp(V z, V low, V high) {
    z = z < low ? low : z;
    return z > high ? high : z;
  }

  Act act_;
  V low_, high_, slope_;
};

// The four passes over x. The constants say what a pass can touch, and null pointers
// what it does not touch in this call.
struct Pass {
  static constexpr bool kSums = false, kReadsOther = false, kWritesOut = false,
                        kWritesGated = false, kReadsMask = false, kWritesMask = false,
                        kReadsFactors = false;

  const void *x, *other;
  void *out, *gated;
  uint8_t* mask;

  SAFE_OPS_INLINE explicit Pass(const Norm& n)
      : x(n.x), other(n.other), out(n.out), gated(n.gated), mask(n.mask) {}
};

template <class C>
struct SumInput : Pass {
  static constexpr bool kSums = true;
  using Pass::Pass;

  template <class V>
  SAFE_OPS_INLINE void apply(Cell<V>& e, const Factors<V>& f) const {
    e.gated = e.centered = e.x - f.center;
  }
};

template <class C>
struct Activate : Pass {
  static constexpr bool kReadsOther = true, kWritesOut = true, kWritesMask = true;
  C curve;

  SAFE_OPS_INLINE explicit Activate(const Norm& n) : Pass(n), curve(n) {}

  template <class V>
  SAFE_OPS_INLINE void apply(Cell<V>& e, const Factors<V>& f) const {
    V z = C::Math::fma(e.x - f.center, f.scale, f.offset);
    if (other) z = z + e.other;
    e.bit = curve.passes(z);
    e.out = curve.value(z);
  }
};

// Outside training this is all of backward.
template <class C>
struct SumGradient : Pass {
  static constexpr bool kSums = true, kReadsOther = true, kWritesOut = true,
                        kWritesGated = true, kReadsMask = true;
  C curve;

  SAFE_OPS_INLINE explicit SumGradient(const Norm& n) : Pass(n), curve(n) {
    if (n.trains()) out = nullptr;
  }

  template <class V>
  SAFE_OPS_INLINE void apply(Cell<V>& e, const Factors<V>& f) const {
    e.centered = e.x - f.center;
    // These are forward's very operations, or the slope could flip near zero.
    const V z = C::Math::fma(e.centered, f.scale, f.offset);
    if (!mask) e.bit = curve.passes(z);
    e.gated = curve.gate(e.other, z, e.bit);
    e.out = e.gated * f.scale;
  }
};

template <class C>
struct InputGradient : SumGradient<C> {
  static constexpr bool kSums = false, kWritesGated = false, kReadsFactors = true;

  SAFE_OPS_INLINE explicit InputGradient(const Norm& n) : SumGradient<C>(n) {
    this->out = n.out;
    if (n.gated) this->other = n.gated, this->mask = nullptr;
  }

  template <class V>
  SAFE_OPS_INLINE void apply(Cell<V>& e, const Factors<V>& f) const {
    if (this->gated) {
      e.centered = e.x - f.center;
      e.gated = e.other;
    } else {
      SumGradient<C>::apply(e, f);
    }
    e.out = (e.gated + C::Math::fma(e.centered, f.tilt, f.shift)) * f.scale;
  }
};

// The factors that a pass uses, each fetched by load(pointer to its row).
template <class P, class W, class Load>
SAFE_OPS_INLINE auto factors_for(const Norm& n, Load load) {
  Factors<decltype(load(n.row<W>(kCenter)))> f{load(n.row<W>(kCenter))};
  if constexpr (P::kWritesOut)
    f.scale = load(n.row<W>(kScale)), f.offset = load(n.row<W>(kOffset));
  if constexpr (P::kReadsFactors)
    f.shift = load(n.factors<W>(0)), f.tilt = load(n.factors<W>(1));
  return f;
}

}  // namespace safe_ops
