// Curves that each stand for several activations, and choose for each vector. A set of
// loops for every activation would take too long to compile.
#pragma once

#include "../curves.h"

namespace safe_ops::cpu {
namespace {

// Every activation that a mask can serve.
template <class M>
struct AnyMasked : Constants<M> {
  using V = typename M::V;
  using Bit = typename Element<V>::Bit;
  int formula;
  bool clamps = Formulas::clamps(formula);
  Clamp<M> clamp;

  SAFE_OPS_INLINE AnyMasked(const Call& act)
      : Constants<M>(act), formula(act.formula), clamp(act) {}

  SAFE_OPS_INLINE Bit passes(V z) const {
    return chosen([z](const auto& curve) SAFE_OPS_LAMBDA { return curve.passes(z); });
  }
  SAFE_OPS_INLINE V value(V z) const {
    return chosen([z](const auto& curve) SAFE_OPS_LAMBDA { return curve.value(z); });
  }
  SAFE_OPS_INLINE V gate(V grad, V z, Bit bit) const {
    return chosen([=](const auto& curve)
                      SAFE_OPS_LAMBDA { return curve.gate(grad, z, bit); });
  }

 private:
  template <class Use>
  SAFE_OPS_INLINE auto chosen(Use use) const {
    if (clamps) return use(clamp);
    decltype(use(clamp)) result{};
    Formulas::with_activation(formula, [&]<class F>(F) SAFE_OPS_LAMBDA {
      if constexpr (!F::kSmooth && !F::kClamps) result = use(Curve<M, F>(*this));
    });
    return result;
  }
};

// SiLU is common enough to have loops of its own.
template <class M>
using OnlySilu = Curve<M, Silu>;

// It makes a call for each vector, which costs little beside an exponential.
template <class M>
struct AnySmooth {
  using Math = M;
  using V = typename M::V;
  using Bit = typename Element<V>::Bit;
  int formula;

  SAFE_OPS_INLINE AnySmooth(const Call& act) : formula(act.formula) {}

  SAFE_OPS_INLINE Bit passes(V) const { return Bit{}; }
  SAFE_OPS_INLINE V value(V z) const { return run<false>(formula, z, z); }
  SAFE_OPS_INLINE V gate(V grad, V z, Bit) const { return run<true>(formula, grad, z); }

 private:
  template <bool kGates>
  static __attribute__((noinline)) V run(int formula, V grad, V z) {
    Formulas::with_activation(formula, [&]<class F>(F) SAFE_OPS_LAMBDA {
      if constexpr (F::kSmooth)
        z = kGates ? F::template gate<M>(grad, z) : F::template value<M>(z);
    });
    return z;
  }
};

}  // namespace
}  // namespace safe_ops::cpu
