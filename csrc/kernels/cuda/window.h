// Eight neighbouring elements of up to 32 bits, of which only some may be wanted.
#pragma once

#include "threads.h"

namespace safe_ops::cuda {

// They are held as words, or the compiler would spend time moving their halves.
template <class T>
class alignas(16) Window {
 public:
  // It reads at least the elements of tensor[first, first + 8) that have a bit in
  // valid. is_wide says that all eight are aligned, and inside the tensor.
  static SAFE_OPS_INLINE Window load(const void* tensor, int64_t first, unsigned valid,
                                     bool is_wide) {
    const T* const from = static_cast<const T*>(tensor) + first;
    Window w{};
    if (is_wide) {
#pragma unroll
      for (int k = 0; k < kWords; k += 4) move16(w.words_ + k, from + k * kInWord);
      return w;
    }
#pragma unroll 1
    for (int i = 0; i < 8; ++i) w.push(valid >> i & 1 ? from[i] : T{});
    return w;
  }

  SAFE_OPS_INLINE void store(void* tensor, int64_t first, unsigned valid,
                             bool is_wide) const {
    T* const to = static_cast<T*>(tensor) + first;
    if (valid == 0xff && is_wide) {
#pragma unroll
      for (int k = 0; k < kWords; k += 4) store16(to + k * kInWord, words_ + k);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        if (valid >> i & 1) to[i] = element(i);
    }
  }

  SAFE_OPS_INLINE float get(int i) const {
    return i % 2 ? odd(i, T{}) : widen(element(i));
  }

  // Sets the elements i and i + 1, for an even i.
  SAFE_OPS_INLINE void set_pair(int i, float low, float high) {
    if constexpr (kInWord == 1) {
      words_[i] = bit_cast<uint32_t>(low), words_[i + 1] = bit_cast<uint32_t>(high);
    } else {
      words_[i / 2] = packed(low, high, T{});
    }
  }

 private:
  static constexpr int kInWord = 4 / sizeof(T), kWords = 8 / kInWord;

  static SAFE_OPS_INLINE uint32_t bits_of(T value) {
    if constexpr (kInWord == 1) {
      return bit_cast<uint32_t>(value);
    } else {
      return value.bits;
    }
  }

  SAFE_OPS_INLINE T element(int i) const {
    if constexpr (kInWord == 1) {
      return bit_cast<T>(words_[i]);
    } else {
      return T{uint16_t(words_[i / 2] >> 16 * (i % 2))};
    }
  }

  SAFE_OPS_INLINE float odd(int i, BFloat16) const {
    return bit_cast<float>(words_[i / 2] & 0xffff0000u);
  }
  template <class Other>
  SAFE_OPS_INLINE float odd(int i, Other) const {
    return widen(element(i));
  }

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  static SAFE_OPS_INLINE uint32_t packed(float low, float high, BFloat16) {
    uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
  }
#endif
  template <class Narrow>
  static SAFE_OPS_INLINE uint32_t packed(float low, float high, Narrow to) {
    narrow(low, to);
    const uint32_t word = to.bits;
    narrow(high, to);
    return word | uint32_t{to.bits} << 16;
  }

  // Moves every element down a place, since a register has no index.
  SAFE_OPS_INLINE void push(T value) {
#pragma unroll
    for (int k = 0; k < kWords; ++k) {
      const uint32_t next = k + 1 < kWords ? words_[k + 1] : bits_of(value);
      words_[k] = kInWord == 1 ? next : words_[k] >> 16 | next << 16;
    }
  }

  // The compiler would split a plain store, to share code with the narrower ones.
  static SAFE_OPS_INLINE void store16(void* to, const uint32_t* from) {
#ifdef __CUDA_ARCH__
    asm volatile(
        "st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
        "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
        : "memory");
#else
    move16(to, from);
#endif
  }

  uint32_t words_[kWords];
};

}  // namespace safe_ops::cuda
