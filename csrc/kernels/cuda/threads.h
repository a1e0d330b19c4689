// What one thread of each CUDA kernel does. A body shares nothing with its neighbours,
// so that the same code runs in a host loop over every block and thread, with no GPU.
#pragma once

#include "../kernels.h"

namespace safe_ops::cuda {

constexpr int kBlock = 256;

SAFE_OPS_INLINE bool aligned(const void* pointer) {
  return uintptr_t(pointer) % 16 == 0;
}

// Moves 16 bytes in one instruction. The host, like the device, needs them aligned.
SAFE_OPS_INLINE void move16(void* to, const void* from) {
#ifdef __CUDA_ARCH__
  *static_cast<uint4*>(to) = *static_cast<const uint4*>(from);
#else
  if (!aligned(to) || !aligned(from)) __builtin_trap();
  memcpy(to, from, 16);
#endif
}

// Divides index by size and returns the remainder. 64-bit division is slow on a GPU.
SAFE_OPS_INLINE int64_t split(int64_t& index, int64_t size) {
  const int64_t whole = index;
  index = (whole | size) >> 32 ? whole / size : uint32_t(whole) / uint32_t(size);
  return whole - index * size;
}

// Eight elements, and so one whole byte of a mask.
template <class T>
struct alignas(16) Group {
  T at[8];

  static SAFE_OPS_INLINE Group load(const T* from, int count) {
    Group group{};
    if (count == 8 && aligned(from)) {
      move(&group, from);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        if (i < count) group.at[i] = from[i];
    }
    return group;
  }

  SAFE_OPS_INLINE void store(T* to, int count) const {
    if (count == 8 && aligned(to)) return move(to, this);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (i < count) to[i] = at[i];
  }

  static SAFE_OPS_INLINE void move(void* to, const void* from) {
#pragma unroll
    for (unsigned i = 0; i < sizeof(Group); i += 16)
      move16(static_cast<char*>(to) + i, static_cast<const char*>(from) + i);
  }
};

// One group.
template <class F, class T>
struct MapThread {
  using Group = cuda::Group<T>;
  Map m;

  int64_t threads() const { return ceil_div(m.count, 8); }

  SAFE_OPS_INLINE Group load_other(int64_t first, int count) const {
    const T* other = static_cast<const T*>(m.other);
    if (m.period == m.count) return Group::load(other + first, count);
    int64_t used = split(first, m.repeat), at = split(first, m.period);
    if (m.repeat == 1 && at + 8 <= m.period) return Group::load(other + at, count);
    Group group;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      group.at[i] = other[at];
      if (++used == m.repeat) used = 0, at = at + 1 == m.period ? 0 : at + 1;
    }
    return group;
  }

  SAFE_OPS_INLINE void operator()(int64_t thread) const {
    const int64_t first = thread * 8;
    const int count = int(least(8, m.count - first));
    Group x = Group::load(static_cast<const T*>(m.x) + first, count), other{};
    if constexpr (F::kBinary) other = load_other(first, count);
    unsigned gate = 0, bits = 0;
    if constexpr (F::kGate != Gate::kNone) gate = m.mask[thread];

    Element<Wide<T>> e{};
    e.a = Wide<T>(m.a);
    e.b = Wide<T>(m.b);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      e.x = widen(x.at[i]);
      e.other = widen(other.at[i]);
      e.bit = gate >> i & 1;
      F::apply(e);
      narrow(e.x, x.at[i]);
      bits |= unsigned(e.bit) << i;
    }

    x.store(static_cast<T*>(m.out) + first, count);
    if (F::kSetsBit && m.mask) m.mask[thread] = uint8_t(bits & ((1u << count) - 1));
  }
};

// Sixteen flags, and so two bytes of the mask.
struct PackThread {
  Pack p;

  int64_t threads() const { return ceil_div(p.count, 16); }

  SAFE_OPS_INLINE void operator()(int64_t thread) const {
    const int64_t first = thread * 16;
    if (first + 16 <= p.count && aligned(p.flags)) {
      alignas(16) uint64_t flags[2];
      move16(flags, p.flags + first);
      const uint8_t flip = p.invert ? 0xff : 0;
      p.mask[thread * 2] = pack_eight(flags[0]) ^ flip;
      p.mask[thread * 2 + 1] = pack_eight(flags[1]) ^ flip;
    } else {
      pack_byte(p, thread * 2);
      if (first + 8 < p.count) pack_byte(p, thread * 2 + 1);
    }
  }
};

// Every parts-th element of one line, so that neighbouring threads read neighbours. It
// copies them to out, unless that is null.
template <class T>
struct ScanThread {
  Lines l;

  int64_t threads() const { return l.outer * l.parts * l.inner; }

  SAFE_OPS_INLINE void operator()(int64_t thread) const {
    int64_t outer = thread;
    const int64_t column = split(outer, l.inner), part = split(outer, l.parts);
    const int64_t first = outer * l.size * l.inner + column, step = l.parts * l.inner;
    const T* x = static_cast<const T*>(l.x) + first;
    int64_t winner = part;
    Wide<T> best = widen(x[part * l.inner]);
#pragma unroll 1
    for (int64_t i = part; i < l.size; i += 8 * l.parts) {
      T values[8];  // All are loaded before any is stored.
#pragma unroll
      for (int k = 0; k < 8; ++k)
        if (i + k * l.parts < l.size) values[k] = x[i * l.inner + k * step];
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        if (i + k * l.parts >= l.size) break;
        if (l.out) static_cast<T*>(l.out)[first + i * l.inner + k * step] = values[k];
        if (beats_in_argmax(widen(values[k]), best))
          best = widen(values[k]), winner = i + k * l.parts;
      }
    }
    (l.parts == 1 ? l.index : l.scratch)[thread] = winner;
  }
};

// Narrows a line's first `from` finalists down to its first `to`. They interleave, so a
// tie goes by index.
template <class T>
struct MergeThread {
  Lines l;
  int64_t from, to;

  int64_t threads() const { return l.outer * to * l.inner; }

  SAFE_OPS_INLINE void operator()(int64_t thread) const {
    int64_t outer = thread;
    const int64_t column = split(outer, l.inner), own = split(outer, to);
    const T* x = static_cast<const T*>(l.x) + outer * l.size * l.inner + column;
    int64_t* finalists = l.scratch + outer * l.parts * l.inner + column;
    int64_t winner = finalists[own * l.inner];
    Wide<T> best = widen(x[winner * l.inner]);
#pragma unroll 4
    for (int64_t part = own + to; part < from; part += to) {
      const int64_t i = finalists[part * l.inner];
      const Wide<T> value = widen(x[i * l.inner]);
      if (i < winner ? !beats_in_argmax(best, value) : beats_in_argmax(value, best))
        best = value, winner = i;
    }
    (to == 1 ? l.index[thread] : finalists[own * l.inner]) = winner;
  }
};

// One element. Where the value leaves room, its key ends with its place, reversed. No
// two keys of a line are then equal, and stock's topk has no tie to settle.
template <class T>
struct KeyThread {
  Lines l;

  int64_t threads() const { return l.outer * l.size * l.inner; }

  SAFE_OPS_INLINE void operator()(int64_t thread) const {
    int64_t key = ranking_key(static_cast<const T*>(l.x)[thread]), rest = thread;
    split(rest, l.inner);
    if (l.has_distinct_keys())
      key = key * (int64_t{1} << 32) + ~uint32_t(split(rest, l.size));
    l.scratch[thread] = key;
  }
};

template <class T>
struct PutThread {
  Lines l;

  int64_t threads() const { return l.outer * l.k * l.inner; }

  SAFE_OPS_INLINE void operator()(int64_t entry) const { put_entry<T>(l, entry); }
};

// One packed byte.
struct FoldThread {
  Fold f;

  int64_t threads() const { return f.bytes(); }

  SAFE_OPS_INLINE void operator()(int64_t byte) const {
    unsigned packed = f.unfolds ? f.packed[byte] : 0, shift = 0;
    for (int64_t at = byte; at < f.count; at += f.bytes(), shift += unsigned(f.bits)) {
      if (f.unfolds) {
        f.places[at] = uint8_t(packed >> shift & ((1u << f.bits) - 1));
      } else {
        packed |= unsigned(f.places[at]) << shift;
      }
    }
    if (!f.unfolds) f.packed[byte] = uint8_t(packed);
  }
};

}  // namespace safe_ops::cuda
