// The vector interface of the loops: Vec<W>, with its loads, stores and mask bits.
// Arithmetic, comparison and ?: come from the compiler's vector types, so that an
// instruction set supplies only the few conversions in its isa_*.h.
#pragma once

#include <utility>

#include "../scalars.h"

#if defined(SAFE_OPS_avx512)
#include "isa_avx512.h"
#elif defined(SAFE_OPS_avx2)
#include "isa_avx2.h"
#elif defined(SAFE_OPS_neon)
#include "isa_neon.h"
#endif

namespace safe_ops::cpu {
namespace {

#ifdef SAFE_OPS_plain

template <class W>
using Vec = W;

template <class T>
SAFE_OPS_INLINE Wide<T> load(const T* from) {
  return widen(*from);
}
template <bool kExact, bool kStream, class T>
SAFE_OPS_INLINE void store(T* to, Wide<T> value) {
  narrow(value, *to);
}
SAFE_OPS_INLINE uint64_t to_bits(bool bit) { return bit; }
template <class W>
SAFE_OPS_INLINE bool from_bits(uint64_t bits) {
  return bits & 1;
}
template <class W>
SAFE_OPS_INLINE W splat(W value) {
  return value;
}
template <class W>
SAFE_OPS_INLINE W evens(W low, W) {
  return low;
}
template <class W>
SAFE_OPS_INLINE void store_bytes(uint8_t* to, W whole_number) {
  *to = uint8_t(whole_number);
}
SAFE_OPS_INLINE void finish_streaming() {}

#else

template <class Element, int kSize>
struct VectorOf {
  typedef Element type __attribute__((vector_size(kSize)));
};
template <class W>
using Vec = typename VectorOf<W, kBytes>::type;
using Shorts = VectorOf<uint16_t, kBytes / 2>::type;

template <class V>
SAFE_OPS_INLINE V read(const void* from) {
  V value;
  memcpy(&value, from, sizeof(value));
  return value;
}

SAFE_OPS_INLINE Vec<float> load(const float* from) { return read<Vec<float>>(from); }
SAFE_OPS_INLINE Vec<double> load(const double* from) { return read<Vec<double>>(from); }
SAFE_OPS_INLINE Vec<float> load(const Half* from) {
  return Vec<float>(from_half(HalfRegister(read<Shorts>(from))));
}
SAFE_OPS_INLINE Vec<float> load(const BFloat16* from) {
  return Vec<float>(Vec<uint32_t>(extend(HalfRegister(read<Shorts>(from)))) << 16);
}

template <bool kStream, class R>
SAFE_OPS_INLINE void write(void* to, R value) {
  if constexpr (kStream) {
    stream(to, value);
  } else {
    memcpy(to, &value, sizeof(value));
  }
}

template <bool kExact, bool kStream, class T>
SAFE_OPS_INLINE void store(T* to, Vec<Wide<T>> value) {
  if constexpr (__is_same(T, Half)) {
    write<kStream>(to, to_half(Register(value)));
  } else if constexpr (__is_same(T, BFloat16)) {
    auto bits = Vec<uint32_t>(value);
    if constexpr (!kExact) bits = round_to_bfloat16(bits);
    write<kStream>(to, truncate(Register(bits >> 16)));
  } else {
    write<kStream>(to, Register(value));
  }
}

template <class Condition>
SAFE_OPS_INLINE uint64_t to_bits(Condition condition) {
  if constexpr (sizeof(condition[0]) == 4) {
    return signs32(Register(condition));
  } else {
    return signs64(Register(condition));
  }
}

template <class W>
SAFE_OPS_INLINE auto from_bits(uint64_t bits) {
  using Condition = decltype(Vec<W>{} > Vec<W>{});
  Condition lane_bits{};
#pragma GCC unroll 16
  for (unsigned i = 0; i < kBytes / sizeof(W); ++i) lane_bits[i] = 1 << i;
  return (lane_bits & int32_t(bits)) == lane_bits;
}

template <class W>
SAFE_OPS_INLINE Vec<W> splat(W value) {
  return value - Vec<W>{};  // Subtracting zero keeps the sign of -0.0.
}

// Every second lane of two vectors.
template <class V, size_t... kLane>
SAFE_OPS_INLINE V evens(V low, V high, std::index_sequence<kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(low, high, (2 * kLane)...);
#else
  return __builtin_shuffle(low, high, decltype(low > high){(2 * kLane)...});
#endif
}
template <class V>
SAFE_OPS_INLINE V evens(V low, V high) {
  return evens(low, high, std::make_index_sequence<kBytes / sizeof(low[0])>{});
}

SAFE_OPS_INLINE void store_bytes(uint8_t* to, Vec<float> whole_numbers) {
  const auto words = __builtin_convertvector(whole_numbers, Vec<int32_t>);
  const auto bytes = __builtin_convertvector(Shorts(truncate(Register(words))),
                                             VectorOf<uint8_t, kBytes / 4>::type);
  memcpy(to, &bytes, sizeof(bytes));
}
SAFE_OPS_INLINE void store_bytes(uint8_t* to, Vec<double> whole_numbers) {
  for (int i = 0; i < kBytes / 8; ++i) to[i] = uint8_t(whole_numbers[i]);
}

#endif

template <class T>
constexpr int kLanes = sizeof(Vec<Wide<T>>) / sizeof(Wide<T>);

}  // namespace
}  // namespace safe_ops::cpu
