#pragma once

#include <arm_neon.h>

#include "../scalars.h"

namespace safe_ops::cpu {
namespace {

constexpr int kBytes = 16;
using Register = uint32x4_t;
using HalfRegister = uint16x4_t;

SAFE_OPS_INLINE uint64_t signs32(Register r) {
  return vaddvq_u32(r & uint32x4_t{1, 2, 4, 8});
}
SAFE_OPS_INLINE uint64_t signs64(Register r) {
  return vaddvq_u64(vreinterpretq_u64_u32(r) & uint64x2_t{1, 2});
}
SAFE_OPS_INLINE Register extend(HalfRegister r) { return vmovl_u16(r); }
SAFE_OPS_INLINE HalfRegister truncate(Register r) { return vmovn_u32(r); }
SAFE_OPS_INLINE Register multiply_add(Register a, Register b, Register c) {
  return Register(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
SAFE_OPS_INLINE Register from_half(HalfRegister r) {
  return vreinterpretq_u32_f32(vcvt_f32_f16(vreinterpret_f16_u16(r)));
}
SAFE_OPS_INLINE HalfRegister to_half(Register r) {
  return vreinterpret_u16_f16(vcvt_f16_f32(vreinterpretq_f32_u32(r)));
}
// Arm cores notice a run of whole-line stores and stream it unasked.
template <class R>
SAFE_OPS_INLINE void stream(void* to, R r) {
  memcpy(to, &r, sizeof(r));
}
SAFE_OPS_INLINE void finish_streaming() {}

}  // namespace
}  // namespace safe_ops::cpu
