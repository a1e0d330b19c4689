#pragma once

#include <immintrin.h>

#include "../scalars.h"

namespace safe_ops::cpu {
namespace {

constexpr int kBytes = 32;
using Register = __m256i;
using HalfRegister = __m128i;

SAFE_OPS_INLINE uint64_t signs32(Register r) { return _mm256_movemask_ps(__m256(r)); }
SAFE_OPS_INLINE uint64_t signs64(Register r) { return _mm256_movemask_pd(__m256d(r)); }
SAFE_OPS_INLINE Register extend(HalfRegister r) { return _mm256_cvtepu16_epi32(r); }
SAFE_OPS_INLINE HalfRegister truncate(Register r) {
  return _mm_packus_epi32(_mm256_castsi256_si128(r), _mm256_extracti128_si256(r, 1));
}
SAFE_OPS_INLINE Register multiply_add(Register a, Register b, Register c) {
  return Register(_mm256_fmadd_ps(__m256(a), __m256(b), __m256(c)));
}
SAFE_OPS_INLINE Register from_half(HalfRegister r) {
  return Register(_mm256_cvtph_ps(r));
}
SAFE_OPS_INLINE HalfRegister to_half(Register r) {
  return _mm256_cvtps_ph(__m256(r), _MM_FROUND_TO_NEAREST_INT);
}
SAFE_OPS_INLINE void stream(void* to, Register r) {
  _mm256_stream_si256(static_cast<Register*>(to), r);
}
SAFE_OPS_INLINE void stream(void* to, HalfRegister r) {
  _mm_stream_si128(static_cast<HalfRegister*>(to), r);
}
SAFE_OPS_INLINE void finish_streaming() { _mm_sfence(); }

}  // namespace
}  // namespace safe_ops::cpu
