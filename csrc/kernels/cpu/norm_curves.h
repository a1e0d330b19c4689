// Curves that each stand for several of curves.h. A set of loops for every activation
// would take too long to compile.
#pragma once

#include "../curves.h"

namespace safe_ops::cpu {
namespace {

template <class M>
struct Piecewise {
  using Math = M;
  using V = typename M::V;
  bool leaks;
  curves::Clamp<M> clamp;
  curves::Leaky<M> leaky;

  SAFE_OPS_INLINE Piecewise(Act act, double slope)
      : leaks(act == Act::kLeakyRelu), clamp(act, slope), leaky(act, slope) {}

  SAFE_OPS_INLINE auto passes(V z) const {
    return leaks ? leaky.passes(z) : clamp.passes(z);
  }
  SAFE_OPS_INLINE V value(V z) const { return leaks ? leaky.value(z) : clamp.value(z); }
  SAFE_OPS_INLINE V gate(V grad, V z, decltype(V{} > V{}) bit) const {
    return leaks ? leaky.gate(grad, z, bit) : clamp.gate(grad, z, bit);
  }
};

template <class M>
using Silu = curves::Smooth<M, Act::kSilu>;

// It makes a call for each vector, which costs little beside an exponential.
template <class M>
struct Rarer {
  using Math = M;
  using V = typename M::V;
  Act act;

  SAFE_OPS_INLINE Rarer(Act given, double) : act(given) {}

  SAFE_OPS_INLINE auto passes(V) const { return decltype(V{} > V{}){}; }
  SAFE_OPS_INLINE V value(V z) const { return value_of(act, z); }
  SAFE_OPS_INLINE V gate(V grad, V z, decltype(V{} > V{})) const {
    return gate_of(act, grad, z);
  }

 private:
  static __attribute__((noinline)) V value_of(Act act, V z) {
    return curves::with_rarer<M>(act, [z](auto curve) { return curve.value(z); });
  }
  static __attribute__((noinline)) V gate_of(Act act, V grad, V z) {
    return curves::with_rarer<M>(
        act, [=](auto curve) { return curve.gate(grad, z, curve.passes(z)); });
  }
};

}  // namespace
}  // namespace safe_ops::cpu
