// A norm fused with an activation: its arguments, and the arithmetic that the CPU loops
// and the CUDA threads share. Forward sums each channel, and then applies a scale, an
// offset and the activation. Backward has two passes too. It finds the slope again from
// the input by the very operations of forward, so that it cannot flip near zero.
// Squares are summed about the median of three elements, so that a large mean cancels
// nothing.
#pragma once

#include "curves.h"

#ifndef __CUDACC_RTC__
#include <math.h>
#endif

namespace safe_ops {

// Where the mean and the variance come from. kSaved repeats an earlier forward.
enum class Source : int32_t { kBatch, kRunning, kSaved };

// A sample's rows in Norm::statistics. With d = x - center, the normalised input is
// (d - remainder) * invstd, and the activation's input is d * scale + offset.
enum Statistic { kCenter, kScale, kOffset, kInvstd, kRemainder, kStatistics };

// x is [samples, outer, channels, inner], and inner is 1 if the layout is
// channels-last. A set of elements shares a mean and a variance. It is `group`
// neighbouring channels of one sample. So a batch norm has one sample and groups of 1,
// an instance norm has many samples, and a group norm has larger groups too.
//
// A run is one plane, or one row if inner is 1. Each has its own bytes of a mask.
//
// Forward: out = act(norm(x + addend) + other), and mask notes where the slope is 1. It
// writes statistics, and updates mean and var if the source is the batch. The addend
// has one value for each sample and channel. It only moves the centers, so no pass
// reads it. Backward: other is the gradient of the output, and out, which may be other,
// gets that of x. gated gets that of the activation's input. The slope is read from
// mask if there is one, and is otherwise found again from x.
struct Norm {
  Call act;
  DType dtype;
  Source source;
  int32_t has_narrow_parameters;  // Of x's type, and not of the type of arithmetic.
  int64_t samples, outer, channels, inner, group;
  // The device chooses these: into how many shares each channel's sums are split, and
  // the bytes of a run in the mask.
  int64_t parts, run_bytes;
  double momentum, eps;
  const void* x;
  void* statistics;
  double* scratch;
  // Any of these may be null.
  const void *other, *weight, *bias;
  void *mean, *var, *out, *gated, *grad_weight, *grad_bias;
  uint8_t* mask;
  const void* addend;

  SAFE_OPS_INLINE bool trains() const { return source == Source::kBatch; }
  SAFE_OPS_INLINE bool is_smooth() const { return Formulas::is_smooth(act.formula); }
  SAFE_OPS_INLINE bool clamps() const { return Formulas::clamps(act.formula); }
  SAFE_OPS_INLINE bool is_batch_norm() const { return samples == 1 && group == 1; }
  SAFE_OPS_INLINE bool has_parameter_gradients() const {
    return grad_weight || grad_bias;
  }
  SAFE_OPS_INLINE int64_t count() const { return samples * outer * channels * inner; }
  SAFE_OPS_INLINE int64_t run() const { return inner == 1 ? channels : inner; }
  SAFE_OPS_INLINE int64_t mask_bytes() const { return count() / run() * run_bytes; }

  // For each sample, scratch holds two rows of sums for each part, and then backward's
  // two rows of factors. The parts are a page apart, or one core would prefetch
  // another's lines.
  SAFE_OPS_INLINE int64_t pitch() const { return (channels + 15) & ~int64_t{15}; }
  SAFE_OPS_INLINE int64_t part_pitch() const { return 2 * pitch() + 512 * (parts > 1); }
  SAFE_OPS_INLINE int64_t scratch_size() const {
    return samples * (parts + 1) * part_pitch();
  }
  template <class S = double>
  SAFE_OPS_INLINE S* sums(int64_t sample, int64_t part) const {
    return reinterpret_cast<S*>(scratch) + (sample * (parts + 1) + part) * part_pitch();
  }
  template <class W>
  SAFE_OPS_INLINE W* factors(int64_t sample, int row) const {
    return reinterpret_cast<W*>(sums(sample, parts) + row * pitch());
  }
  template <class W>
  SAFE_OPS_INLINE W* row(int64_t sample, Statistic statistic) const {
    return static_cast<W*>(statistics) + (sample * kStatistics + statistic) * channels;
  }
};

// What a pass knows of a channel. With g the gradient of the activation's input, that
// of x is g * scale + (x - center) * tilt + shift.
template <class V>
struct Factors {
  V center, scale, offset, shift, tilt;
};

template <class W>
SAFE_OPS_INLINE W median(W a, W b, W c) {
  const W low = a < b ? a : b, high = a < b ? b : a;
  return c < low ? low : c > high ? high : c;
}

// The steps that take one channel of one sample at a time, between the passes over x.
template <class T>
struct Channel {
  using W = Wide<T>;
  const Norm& n;
  int64_t sample, c;

  SAFE_OPS_INLINE double addend() const {
    return n.addend ? static_cast<const W*>(n.addend)[sample * n.channels + c] : 0;
  }

  // Squares are summed about this, or a large mean would cancel the variance. It is the
  // median of three of the set's elements, so that one outlier does no harm.
  SAFE_OPS_INLINE W guess_center(int64_t first) const {
    const Channel lead{n, sample, first};
    return median(lead.element(44), lead.element(110), lead.element(202)) - W(addend());
  }

  // Both of these store the statistics if they are told to. The sums are the set's.
  SAFE_OPS_INLINE Factors<W> from_sums(double guess, double sum, double squares,
                                       bool stores) const {
    const double count = set_size(), shift = sum * (1 / count);
    const double spread = squares * (1 / count) - shift * shift;
    const double var = spread < 0 ? 0 : spread;
    const W center = W(guess + shift);
    if (stores && n.mean) update(n.mean, guess + shift + addend());
    if (stores && n.var) update(n.var, var * count / (count - 1));
    return settle(center, guess - center + shift, var, stores);
  }
  SAFE_OPS_INLINE Factors<W> from_running(bool stores) const {
    const double mean = (n.mean ? read(n.mean) : 0) - addend();
    return settle(W(mean), mean - W(mean), n.var ? read(n.var) : 1, stores);
  }

  // Given the set's sums of g * scale, and of that times x - center.
  SAFE_OPS_INLINE void from_gradient(double sum, double moment, W& shift,
                                     W& tilt) const {
    const double share = 1 / set_size();
    const double slope = for_weight(sum, moment) * saved(kInvstd) * share;
    shift = W(saved(kRemainder) * slope - sum * share);
    tilt = W(-slope);
  }

  // This sample's term of the weight's gradient, given the channel's sums of g, and of
  // g times x - center. The first is its term of the bias's gradient.
  SAFE_OPS_INLINE double for_weight(double sum, double moment) const {
    return (moment - saved(kRemainder) * sum) * saved(kInvstd);
  }
  SAFE_OPS_INLINE void write_gradients(double of_weight, double of_bias) const {
    if (n.grad_weight) write(n.grad_weight, of_weight);
    if (n.grad_bias) write(n.grad_bias, of_bias);
  }

  SAFE_OPS_INLINE W& saved(Statistic statistic) const {
    return n.row<W>(sample, statistic)[c];
  }

 private:
  SAFE_OPS_INLINE double set_size() const {
    return double(n.outer * n.group * n.inner);
  }
  // The one that is at / 256 of the way through each dimension of the set that starts
  // at this channel.
  SAFE_OPS_INLINE W element(int at) const {
    const Channel own{n, sample, c + (at * n.group >> 8)};
    const int64_t run = (sample * n.outer + (at * n.outer >> 8)) * n.channels + own.c;
    return widen(static_cast<const T*>(n.x)[run * n.inner + (at * n.inner >> 8)]) +
           W(own.addend());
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
    write(running, n.momentum * value + (1 - n.momentum) * read(running));
  }
  SAFE_OPS_INLINE Factors<W> settle(W center, double remainder, double var,
                                    bool stores) const {
    const double invstd = 1 / sqrt(var + n.eps);
    const double scale = n.weight ? invstd * read(n.weight) : invstd;
    const Factors<W> f{center, W(scale),
                       W((n.bias ? read(n.bias) : 0) - remainder * scale)};
    if (!stores) return f;
    saved(kCenter) = f.center, saved(kScale) = f.scale, saved(kOffset) = f.offset;
    saved(kInvstd) = W(invstd), saved(kRemainder) = W(remainder);
    return f;
  }
};

// What a pass reads and leaves of one element, or of a vector of them. A pass that sums
// adds up gated, and gated * centered.
template <class V>
struct Cell {
  V x, other, centered, gated, out;
  decltype(V{} > V{}) bit;
};

// The four passes over x. The constants say what a pass can touch, and null pointers
// what it does not touch in this call. C is a curve of curves.h.
struct Pass {
  static constexpr bool kSums = false, kReadsOther = false, kWritesOut = false,
                        kWritesGated = false, kReadsMask = false, kWritesMask = false,
                        kReadsFactors = false;

  const void *x, *other;
  void *out, *gated;
  uint8_t* mask;
  // What apply() asks, which a loop may fix. The second says that other is the gradient
  // of the activation's input.
  bool has_mask, is_gated = false;

  SAFE_OPS_INLINE explicit Pass(const Norm& n)
      : x(n.x),
        other(n.other),
        out(n.out),
        gated(n.gated),
        mask(n.mask),
        has_mask(n.mask) {}
};

struct SumInput : Pass {
  static constexpr bool kSums = true;
  using Pass::Pass;

  template <class C, class V>
  SAFE_OPS_INLINE void apply(const C&, Cell<V>& e, const Factors<V>& f) const {
    e.gated = e.centered = e.x - f.center;
  }
};

struct Activate : Pass {
  static constexpr bool kReadsOther = true, kWritesOut = true, kWritesMask = true;
  using Pass::Pass;

  template <class C, class V>
  SAFE_OPS_INLINE void apply(const C& curve, Cell<V>& e, const Factors<V>& f) const {
    V z = C::Math::fma(e.x - f.center, f.scale, f.offset);
    if (other) z = z + e.other;
    e.bit = curve.passes(z);
    e.out = curve.value(z);
  }
};

// Outside training this is all of backward.
struct SumGradient : Pass {
  static constexpr bool kSums = true, kReadsOther = true, kWritesOut = true,
                        kWritesGated = true, kReadsMask = true;

  SAFE_OPS_INLINE explicit SumGradient(const Norm& n) : Pass(n) {
    if (n.trains()) out = nullptr;
  }

  template <class C, class V>
  SAFE_OPS_INLINE void apply(const C& curve, Cell<V>& e, const Factors<V>& f) const {
    e.centered = e.x - f.center;
    // These are forward's very operations, or the slope could flip near zero.
    const V z = C::Math::fma(e.centered, f.scale, f.offset);
    if (!has_mask) e.bit = curve.passes(z);
    e.gated = curve.gate(e.other, z, e.bit);
    e.out = e.gated * f.scale;
  }
};

// If the last pass has stored gated, this one reads that, and needs no curve.
struct InputGradient : SumGradient {
  static constexpr bool kSums = false, kWritesGated = false, kReadsFactors = true;

  SAFE_OPS_INLINE explicit InputGradient(const Norm& n) : SumGradient(n) {
    out = n.out;
    if (n.gated) other = n.gated, mask = nullptr, is_gated = true;
  }

  template <class C, class V>
  SAFE_OPS_INLINE void apply(const C& curve, Cell<V>& e, const Factors<V>& f) const {
    if (is_gated) {
      e.centered = e.x - f.center;
      e.gated = e.other;
    } else {
      SumGradient::apply(curve, e, f);
    }
    e.out = C::Math::fma(e.gated, f.scale, C::Math::fma(e.centered, f.tilt, f.shift));
  }
};

}  // namespace safe_ops
