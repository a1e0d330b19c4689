// The AVX-512 intrinsics that csrc/kernels/cpu/isa_avx512.h uses, lane by lane.
// QEMU has no AVX-512, so on other processors the loops are run at their real width
// through these.
#pragma once

#include "kernels/scalars.h"

typedef long long __m512i __attribute__((vector_size(64)));
typedef long long __m256i __attribute__((vector_size(32)));
typedef float __m512 __attribute__((vector_size(64)));
typedef uint32_t Words __attribute__((vector_size(64)));
typedef uint16_t Halves __attribute__((vector_size(32)));
enum { _MM_FROUND_TO_NEAREST_INT = 0, _MM_FROUND_NO_EXC = 8 };

inline unsigned _mm512_movepi32_mask(__m512i r) {
  unsigned bits = 0;
  for (int i = 0; i < 16; ++i) bits |= (Words(r)[i] >> 31) << i;
  return bits;
}
inline unsigned _mm512_movepi64_mask(__m512i r) {
  unsigned bits = 0;
  for (int i = 0; i < 8; ++i) bits |= unsigned(r[i] < 0) << i;
  return bits;
}
inline __m512i _mm512_cvtepu16_epi32(__m256i r) {
  return __m512i(__builtin_convertvector(Halves(r), Words));
}
inline __m256i _mm512_cvtepi32_epi16(__m512i r) {
  return __m256i(__builtin_convertvector(Words(r), Halves));
}
inline __m512 _mm512_cvtph_ps(__m256i r) {
  __m512 wide{};
  for (int i = 0; i < 16; ++i) wide[i] = safe_ops::widen(safe_ops::Half{Halves(r)[i]});
  return wide;
}
inline __m256i _mm512_cvtps_ph(__m512 r, int) {
  Halves halves{};
  for (int i = 0; i < 16; ++i) {
    safe_ops::Half half;
    safe_ops::narrow(r[i], half);
    halves[i] = half.bits;
  }
  return __m256i(halves);
}
inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}
template <class R>
inline void store_aligned(R* to, R r) {
  if (uintptr_t(to) % sizeof(R)) __builtin_trap();
  memcpy(to, &r, sizeof(R));
}
inline void _mm512_stream_si512(__m512i* to, __m512i r) { store_aligned(to, r); }
inline void _mm256_stream_si256(__m256i* to, __m256i r) { store_aligned(to, r); }
inline void _mm_sfence() {}
