// Stock's CPU bernoulli_ takes two words of a Mersenne Twister for each element, one
// call at a time, which is nine tenths of dropout's cost. This draws the same words in
// batches that the compiler vectorises.
#pragma once

#include "loops.h"

namespace safe_ops::cpu {
namespace {

constexpr int kTwisterWords = 624;

SAFE_OPS_INLINE uint32_t twisted(uint32_t high, uint32_t low, uint32_t far) {
  const uint32_t joined = (high & 0x80000000u) | (low & 0x7fffffffu);
  return far ^ (joined >> 1) ^ (-(low & 1u) & 0x9908b0dfu);
}

void refill(uint32_t* state) {
  constexpr int kFar = 397, kLast = kTwisterWords - 1, kWrap = kTwisterWords - kFar;
  for (int i = 0; i < kWrap; ++i)
    state[i] = twisted(state[i], state[i + 1], state[i + kFar]);
  for (int i = kWrap; i < kLast; ++i)
    state[i] = twisted(state[i], state[i + 1], state[i - kWrap]);
  state[kLast] = twisted(state[kLast], state[0], state[kFar - 1]);
}

SAFE_OPS_INLINE uint32_t tempered(uint32_t word) {
  word ^= word >> 11;
  word ^= (word << 7) & 0x9d2c5680u;
  word ^= (word << 15) & 0xefc60000u;
  return word ^ (word >> 18);
}

void draw(uint32_t* state, int& unread, uint64_t bound, uint8_t* __restrict flags,
          int64_t count) {
  const uint32_t bound_high = uint32_t(bound >> 32), bound_low = uint32_t(bound);
  uint32_t words[kTwisterWords + 1];
  for (int64_t held = 0; count > 0;) {
    if (unread == 0) refill(state), unread = kTwisterWords;
    const int64_t taken = least(unread, 2 * count - held);
    const uint32_t* next = state + kTwisterWords - unread;
    for (int64_t i = 0; i < taken; ++i) words[held + i] = tempered(next[i]);
    unread -= taken;
    held += taken;

    const int64_t pairs = held / 2;
    for (int64_t i = 0; i < pairs; ++i) {
      const uint32_t high = words[2 * i] & 0x1fffffu, low = words[2 * i + 1];
      flags[i] = (high < bound_high) | ((high == bound_high) & (low < bound_low));
    }
    flags += pairs;
    count -= pairs;
    words[0] = words[held - 1];  // The first half of a pair, if one is left over.
    held %= 2;
  }
}

}  // namespace
}  // namespace safe_ops::cpu
