// The single-threaded loops of one instruction set. Each does the units [begin, end).
#pragma once

#include "../kernels.h"

namespace safe_ops::cpu {

constexpr int64_t kWord = 64;      // Elements in a unit of map and pack: one mask word.
constexpr int64_t kColumns = 256;  // Neighbouring lines in a unit of argmax.

// Fewer elements than this are not worth waking a thread for.
constexpr int64_t kGrain = 32768;

// The stages of a fused norm: five that settle channels, then the four passes.
enum class Stage {
  kGuessCenters,
  kFromSums,
  kFromRunning,
  kFromGradient,
  kParameterGradients,
  kSumInput,
  kActivate,
  kSumGradient,
  kInputGradient
};
// In one sample, a range of the outer dimension and one of the channels. A pass over a
// channels-last tensor takes all the channels.
struct Tile {
  int64_t sample, part, first, end, first_channel, end_channel;
};

struct Loops {
  const char* name;
  // With stream, stores bypass the cache, and out must be aligned to 64 bytes.
  void (*map)(const Map&, int64_t begin, int64_t end, bool stream);
  void (*pack)(const Pack&, int64_t begin, int64_t end);
  void (*argmax)(const Lines&, int64_t begin, int64_t end);
  void (*top)(const Lines&, int64_t begin, int64_t end);  // For a k above 1.
  void (*put)(const Lines&, int64_t begin, int64_t end);
  void (*pool)(const Pool&, int64_t begin, int64_t end);
  void (*unpool)(const Pool&, int64_t begin, int64_t end);
  void (*fold)(const Fold&, int64_t begin, int64_t end);
  // Each flag says whether the low 53 bits of two more words are below bound.
  void (*draw)(uint32_t* state, int& unread, uint64_t bound, uint8_t* flags, int64_t);
  void (*norm)(const Norm&, Stage, const Tile&);
};

inline int64_t argmax_units(const Lines& l) {
  return l.outer * ceil_div(l.inner, kColumns);
}
inline int64_t pool_units(const Pool& p) { return p.planes * p.height.out; }

extern const Loops plain, avx2, avx512, neon;

}  // namespace safe_ops::cpu
