// The k largest elements of a line. Among equal values the lowest index wins, and NaN
// counts as the largest.
#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "loops.h"

namespace safe_ops::cpu {
namespace {

template <class T>
class Ranking {
  using Key = decltype(ranking_key(T{}));  // With it, the loops need no case for NaN.
  static constexpr Key kTaken = -std::numeric_limits<Key>::max();
  static constexpr int kChunk = 512, kGroup = 32;

  struct Candidate {
    Key key;
    int64_t index;
  };

 public:
  explicit Ranking(const Lines& l) : size_(l.size), step_(l.inner), k_(l.k) {}

  void operator()(const T* x, int64_t* index) {
    size_ <= kChunk&& k_ <= 32 ? by_passes(x, index) : by_threshold(x, index);
  }

 private:
  // Returns the count, rounded up to whole groups.
  int read(const T* x, int count) {
    if (step_ == 1) {
      for (int i = 0; i < count; ++i) keys_[i] = ranking_key(x[i]);
    } else {
      for (int i = 0; i < count; ++i) keys_[i] = ranking_key(x[i * step_]);
    }
    for (; count % kGroup; ++count) keys_[count] = kTaken;
    return count;
  }

  // Each pass takes one winner out. The compiler vectorises them, and none branches.
  void by_passes(const T* x, int64_t* index) {
    const int count = read(x, int(size_));
    Key best = kTaken;
    for (int i = 0; i < count; ++i) best = keys_[i] > best ? keys_[i] : best;
    for (int64_t rank = 0; rank < k_; ++rank) {
      Key at = kChunk;
      for (int i = 0; i < count; ++i) {
        const Key place = keys_[i] == best ? i : kChunk;
        at = place < at ? place : at;
      }
      index[rank * step_] = at;
      if (rank + 1 == k_) return;
      best = kTaken;
      for (int i = 0; i < count; ++i) {
        keys_[i] = i == int(at) ? kTaken : keys_[i];
        best = keys_[i] > best ? keys_[i] : best;
      }
    }
  }

  // Collects what beats the k-th best so far, and thins that out when it has doubled.
  void by_threshold(const T* x, int64_t* index) {
    Key threshold = kTaken;
    candidates_.clear();
    for (int64_t start = 0; start < size_; start += kChunk) {
      const int count = read(x + start * step_, int(least(kChunk, size_ - start)));
      for (int first = 0; first < count; first += kGroup) {
        uint32_t better = 0;
#pragma GCC unroll 1
        for (int i = 0; i < kGroup; ++i) better += keys_[first + i] > threshold;
        for (int i = first; better; ++i)
          if (keys_[i] > threshold)
            candidates_.push_back({keys_[i], start + i}), --better;
        if (int64_t(candidates_.size()) >= 2 * k_) threshold = keep_best();
      }
    }
    keep_best();
    for (int64_t rank = 0; rank < k_; ++rank)
      index[rank * step_] = candidates_[rank].index;
  }

  Key keep_best() {
    const auto last = candidates_.begin() + (k_ - 1);
    std::nth_element(candidates_.begin(), last, candidates_.end(),
                     [](const Candidate& a, const Candidate& b) {
                       return a.key != b.key ? a.key > b.key : a.index < b.index;
                     });
    candidates_.resize(k_);
    return candidates_.back().key;
  }

  const int64_t size_, step_, k_;
  alignas(64) Key keys_[kChunk];
  std::vector<Candidate> candidates_;
};

// A unit is one line.
void top(const Lines& l, int64_t begin, int64_t end) {
  with_type(l.dtype, [&](auto type) {
    const auto* x = static_cast<const decltype(type)*>(l.x);
    Ranking<decltype(type)> rank(l);
    for (int64_t line = begin; line < end; ++line) {
      const int64_t outer = line / l.inner, column = line % l.inner;
      rank(x + outer * l.size * l.inner + column,
           l.index + outer * l.k * l.inner + column);
    }
  });
}

}  // namespace
}  // namespace safe_ops::cpu
