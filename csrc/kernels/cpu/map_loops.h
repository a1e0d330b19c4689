// Elementwise formulas and packing, one mask word at a time.
#pragma once

#include "loops.h"
#include "vectors.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
              "mask words are little-endian");

namespace safe_ops::cpu {
namespace {

template <class F, bool kStream, class T>
SAFE_OPS_INLINE uint64_t map_word(Element<Vec<Wide<T>>> e, const T* x, const T* other,
                                  T* out, uint64_t gate) {
  uint64_t bits = 0;
#pragma GCC unroll 8
  for (int i = 0; i < kWord; i += kLanes<T>) {
    e.x = load(x + i);
    if constexpr (F::kBinary) e.other = load(other + i);
    if constexpr (F::kGate != Gate::kNone) e.bit = from_bits<Wide<T>>(gate >> i);
    F::apply(e);
    store<F::kExact, kStream>(out + i, e.x);
    if constexpr (F::kSetsBit) bits |= to_bits(e.bit) << i;
  }
  return bits;
}

// Walks the second operand a word at a time, spelling it out where it broadcasts.
template <class T>
class Operand {
 public:
  Operand(const Map& m, int64_t start)
      : values_(static_cast<const T*>(m.other)),
        repeat_(m.repeat),
        period_(m.period),
        at_(start / repeat_ % period_),
        used_(start % repeat_) {}

  SAFE_OPS_INLINE const T* next() {
    if (repeat_ == 1 && at_ + kWord <= period_) {
      const T* run = values_ + at_;
      at_ = at_ + kWord == period_ ? 0 : at_ + kWord;
      return run;
    }
    return spell();
  }

 private:
  const T* spell() {
    for (int64_t i = 0, run; i < kWord; i += run) {
      if (repeat_ == 1) {
        run = least(kWord - i, period_ - at_);
        memcpy(word_ + i, values_ + at_, run * sizeof(T));
        at_ += run;
      } else {
        run = least(kWord - i, repeat_ - used_);
        const T value = values_[at_];
        for (int64_t j = 0; j < run; ++j) word_[i + j] = value;
        if ((used_ += run) == repeat_) used_ = 0, ++at_;
      }
      if (at_ == period_) at_ = 0;
    }
    return word_;
  }

  const T* values_;
  int64_t repeat_, period_, at_, used_;
  T word_[kWord];
};

template <class F, bool kStream, class T>
__attribute__((noinline)) void map_words(const Map& m, const T* x, Operand<T>& other,
                                         T* out, uint8_t* mask, int64_t words) {
  Element<Vec<Wide<T>>> e{};
  e.a = splat(Wide<T>(m.a));
  e.b = splat(Wide<T>(m.b));
  for (int64_t w = 0; w < words; ++w, x += kWord, out += kWord) {
    uint64_t bits = 0;
    if constexpr (F::kGate != Gate::kNone) memcpy(&bits, mask + w * 8, 8);
    bits = map_word<F, kStream>(e, x, F::kBinary ? other.next() : x, out, bits);
    if (F::kSetsBit && mask) memcpy(mask + w * 8, &bits, 8);
  }
}

template <class F, class T>
void map_range(const Map& m, int64_t begin, int64_t end, bool stream) {
  const T* x = static_cast<const T*>(m.x) + begin * kWord;
  T* out = static_cast<T*>(m.out) + begin * kWord;
  uint8_t* mask = m.mask ? m.mask + begin * 8 : nullptr;
  Operand<T> other(m, begin * kWord);
  const int64_t count = least(end * kWord, m.count) - begin * kWord;
  const int64_t words = count / kWord, rest = count % kWord;

  if (stream && kLanes<T> > 1) {
    map_words<F, (kLanes<T> > 1)>(m, x, other, out, mask, words);
    finish_streaming();
  } else {
    map_words<F, false>(m, x, other, out, mask, words);
  }
  if (rest == 0) return;

  T tail[kWord] = {};
  uint64_t bits = 0;
  memcpy(tail, x + words * kWord, rest * sizeof(T));
  if (F::kGate != Gate::kNone) memcpy(&bits, mask + words * 8, ceil_div(rest, 8));
  map_words<F, false>(m, tail, other, tail, reinterpret_cast<uint8_t*>(&bits), 1);
  memcpy(out + words * kWord, tail, rest * sizeof(T));
  bits &= (uint64_t{1} << rest) - 1;
  if (F::kSetsBit && mask) memcpy(mask + words * 8, &bits, ceil_div(rest, 8));
}

void map(const Map& m, int64_t begin, int64_t end, bool stream) {
  Formulas::with_map(m.formula, [&](auto formula) {
    with_type(m.dtype, [&](auto type) {
      map_range<decltype(formula), decltype(type)>(m, begin, end, stream);
    });
  });
}

void pack(const Pack& args, int64_t begin, int64_t end) {
  const Pack p = args;  // A byte store could alias the caller's copy.
  const int64_t whole = least(end * 8, p.count / 8);
  const uint8_t flip = p.invert ? 0xff : 0;
#pragma GCC unroll 4
  for (int64_t byte = begin * 8; byte < whole; ++byte) {
    uint64_t flags;
    memcpy(&flags, p.flags + byte * 8, 8);
    p.mask[byte] = pack_eight(flags) ^ flip;
  }
  if (whole < end * 8 && p.count % 8) pack_byte(p, whole);
}

}  // namespace
}  // namespace safe_ops::cpu
