#pragma once

#include <immintrin.h>

#include "../scalars.h"

namespace safe_ops::cpu {
namespace {

constexpr int kBytes = 64;
using Register = __m512i;
using HalfRegister = __m256i;

SAFE_OPS_INLINE uint64_t signs32(Register r) { return _mm512_movepi32_mask(r); }
SAFE_OPS_INLINE uint64_t signs64(Register r) { return _mm512_movepi64_mask(r); }
SAFE_OPS_INLINE Register extend(HalfRegister r) { return _mm512_cvtepu16_epi32(r); }
SAFE_OPS_INLINE HalfRegister truncate(Register r) { return _mm512_cvtepi32_epi16(r); }
SAFE_OPS_INLINE Register multiply_add(Register a, Register b, Register c) {
  return Register(_mm512_fmadd_ps(__m512(a), __m512(b), __m512(c)));
}
SAFE_OPS_INLINE Register from_half(HalfRegister r) {
  return Register(_mm512_cvtph_ps(r));
}
SAFE_OPS_INLINE HalfRegister to_half(Register r) {
  return _mm512_cvtps_ph(__m512(r), _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}
SAFE_OPS_INLINE void stream(void* to, Register r) {
  _mm512_stream_si512(static_cast<Register*>(to), r);
}
SAFE_OPS_INLINE void stream(void* to, HalfRegister r) {
  _mm256_stream_si256(static_cast<HalfRegister*>(to), r);
}
SAFE_OPS_INLINE void finish_streaming() { _mm_sfence(); }

}  // namespace
}  // namespace safe_ops::cpu
