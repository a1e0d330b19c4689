// A hash of bytes on the host, which shows a write that nothing has heard of.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

namespace safe_ops {

inline uint64_t mixed(uint64_t state, uint64_t word) {
  return std::rotl((state ^ word) * 0x9e3779b97f4a7c15, 29);
}

// The lanes are independent, so that this runs at the speed of memory.
inline uint64_t hash(const char* bytes, int64_t count) {
  std::array<uint64_t, 8> lanes{};
  constexpr int64_t kBlock = sizeof(lanes);
  const auto add = [&](const char* block) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (size_t i = 0; i < 8; ++i) {
      uint64_t word;
      std::memcpy(&word, block + 8 * i, 8);
      lanes[i] = mixed(lanes[i], word);
    }
  };
  for (; count >= kBlock; count -= kBlock, bytes += kBlock) add(bytes);
  char last[kBlock] = {};
  std::memcpy(last, bytes, count);
  add(last);
  uint64_t all = 0;
  for (const uint64_t lane : lanes) all = mixed(all, lane);
  return all;
}

}  // namespace safe_ops
