// The four element types, and their conversion to the type that arithmetic uses.
#pragma once

#ifdef __CUDACC_RTC__  // NVRTC has no standard library.
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;
using uintptr_t = uint64_t;
#else
#include <cstdint>
#include <cstring>
#endif

// Always inlined: the loops are compiled once per instruction set, and the linker
// must not be left with an AVX-512 copy of a function that the plain loops call.
#ifdef __CUDACC__
#define SAFE_OPS_INLINE __host__ __device__ __forceinline__
#define SAFE_OPS_LAMBDA
#else
#define SAFE_OPS_INLINE inline __attribute__((always_inline))
#define SAFE_OPS_LAMBDA __attribute__((always_inline))
#endif

// For a template that is given the host's lambdas as well as the device's.
#if defined(__CUDACC__) && !defined(__CUDACC_RTC__)
#define SAFE_OPS_ANY_CALLER _Pragma("nv_exec_check_disable")
#else
#define SAFE_OPS_ANY_CALLER
#endif

namespace safe_ops {

enum class DType : int32_t { kHalf, kBFloat16, kFloat, kDouble };

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

SAFE_OPS_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
SAFE_OPS_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
SAFE_OPS_INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

template <class To, class From>
SAFE_OPS_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

SAFE_OPS_INLINE float widen(float x) { return x; }
SAFE_OPS_INLINE double widen(double x) { return x; }
SAFE_OPS_INLINE float widen(BFloat16 x) {
  return bit_cast<float>(uint32_t{x.bits} << 16);
}
SAFE_OPS_INLINE float widen(Half x) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#else
  const uint32_t sign = uint32_t{x.bits & 0x8000u} << 16;
  const uint32_t rest = x.bits & 0x7fffu;
  const uint32_t subnormal = bit_cast<uint32_t>(float(int32_t(rest)) * 0x1p-24f);
  const uint32_t normal = (rest << 13) + ((rest >= 0x7c00u ? 224u : 112u) << 23);
  return bit_cast<float>(sign | (rest < 0x400u ? subnormal : normal));
#endif
}

template <class T>
using Wide = decltype(widen(T{}));

// Rounds to nearest even, into the upper 16 bits. U is uint32_t or a vector of it.
template <class U>
SAFE_OPS_INLINE U round_to_bfloat16(U bits) {
  const U rounded = bits + 0x7fffu + ((bits >> 16) & 1u);
  return (bits & 0x7fffffffu) > 0x7f800000u ? bits | 0x400000u : rounded;
}

SAFE_OPS_INLINE void narrow(float x, float& to) { to = x; }
SAFE_OPS_INLINE void narrow(double x, double& to) { to = x; }
SAFE_OPS_INLINE void narrow(float x, BFloat16& to) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(x));
#else
  to.bits = uint16_t(round_to_bfloat16(bit_cast<uint32_t>(x)) >> 16);
#endif
}
SAFE_OPS_INLINE void narrow(float x, Half& to) {
#ifdef __CUDA_ARCH__
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(x));
#else
  const uint32_t bits = bit_cast<uint32_t>(x);
  const uint32_t rest = bits & 0x7fffffffu;
  // The spacing of floats at 0.5 is that of subnormal halves, so this sum rounds.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(rest) + 0.5f) & 0x7ffu;
  const uint32_t normal = (rest - (112u << 23) + 0xfffu + ((rest >> 13) & 1u)) >> 13;
  const uint32_t finite = rest < (113u << 23) ? subnormal : normal;
  const uint32_t beyond = rest > 0x7f800000u ? 0x7e00u : 0x7c00u;
  to.bits = uint16_t((bits >> 16 & 0x8000u) | (rest < (143u << 23) ? finite : beyond));
#endif
}

// Calls visit(T{}) with the element type that dtype names.
template <class Visit>
inline void with_type(DType dtype, Visit&& visit) {
  switch (dtype) {
    case DType::kHalf:
      return visit(Half{});
    case DType::kBFloat16:
      return visit(BFloat16{});
    case DType::kFloat:
      return visit(float{});
    case DType::kDouble:
      return visit(double{});
  }
}

}  // namespace safe_ops
