// The arithmetic of every op. The CPU loops call it on vectors, CUDA on scalars.
#pragma once

#include "scalars.h"

namespace safe_ops {

// What a formula works on. It leaves its result in x, and its mask bit in bit.
template <class Value>
struct Element {
  using Bit = decltype(Value{} > Value{});
  Value x, other, a, b, zero;
  Bit bit;
};

// Whether a formula reads its bit, and what a true flag from the caller then means.
enum class Gate { kNone, kPass, kBlock };

struct Formula {
  static constexpr Gate kGate = Gate::kNone;
  static constexpr bool kSetsBit = false;
  static constexpr bool kBinary = false;
  // The result is an input or zero, so a 16-bit type needs no rounding.
  static constexpr bool kExact = false;
  // Stock's gradient has a zero-valued edge to the input under create_graph.
  static constexpr bool kAnchored = false;
  // It only clamps, and has bounds(). A norm runs all of these in one set of loops.
  static constexpr bool kClamps = false;
  static constexpr bool kSmooth = false;
};
struct Gated : Formula {
  static constexpr Gate kGate = Gate::kPass;
};
struct Activation : Formula {
  static constexpr bool kSetsBit = true;
  static constexpr bool kAnchored = true;
};

// A formula's code in the table below, and its constants.
struct Call {
  int32_t formula;
  double a, b;
};

// NaN stands for no bound.
struct Bounds {
  static SAFE_OPS_INLINE double none() { return bit_cast<float>(0x7fc00000u); }
  double low = none(), high = none();
};

#define SAFE_OPS_APPLY \
  template <class E>   \
  static SAFE_OPS_INLINE void apply(E& e)

// The four backward maps. Each is linear and diagonal, and so its own backward. It gets
// the forward's a as both of its constants.

struct Select : Gated {
  static constexpr char kName[] = "select";
  using Backward = Select;
  static constexpr bool kExact = true;
  SAFE_OPS_APPLY { e.x = e.bit ? e.x : e.zero; }
};
struct Leak : Gated {
  static constexpr char kName[] = "leak";
  using Backward = Leak;
  SAFE_OPS_APPLY { e.x = e.bit ? e.x : e.x * e.a; }
};
struct Dropout : Gated {
  static constexpr char kName[] = "dropout";
  using Backward = Dropout;
  SAFE_OPS_APPLY { e.x = e.x * (e.bit ? e.b : e.zero); }
};
struct SelectScaled : Gated {
  static constexpr char kName[] = "select_scaled";
  using Backward = SelectScaled;
  SAFE_OPS_APPLY { e.x = e.bit ? e.x * e.a : e.zero; }
};

struct Copy : Formula {
  static constexpr char kName[] = "copy";
  using Backward = Copy;
  static constexpr bool kExact = true, kClamps = true;
  static SAFE_OPS_INLINE Bounds bounds(const Call&) { return {}; }
  SAFE_OPS_APPLY { (void)e; }
};
struct MaskedFill : Formula {
  static constexpr char kName[] = "masked_fill";
  using Backward = Select;
  static constexpr Gate kGate = Gate::kBlock;
  SAFE_OPS_APPLY { e.x = e.bit ? e.x : e.a; }
};
struct Relu : Activation {
  static constexpr char kName[] = "relu";
  using Backward = Select;
  static constexpr bool kExact = true, kClamps = true;
  static SAFE_OPS_INLINE Bounds bounds(const Call&) { return {0}; }
  SAFE_OPS_APPLY {
    e.bit = !(e.x <= e.zero);  // NaN must pass, so negate <=.
    e.x = e.x < e.zero ? e.zero : e.x;
  }
};
struct LeakyRelu : Activation {
  static constexpr char kName[] = "leaky_relu";
  using Backward = Leak;
  SAFE_OPS_APPLY {
    e.bit = e.x > e.zero;
    Leak::apply(e);
  }
};
struct Threshold : Activation {
  static constexpr char kName[] = "threshold";
  using Backward = Select;
  SAFE_OPS_APPLY {
    e.bit = !(e.x <= e.a);
    e.x = e.bit ? e.x : e.b;
  }
};
struct Hardtanh : Activation {
  static constexpr char kName[] = "hardtanh";
  using Backward = Select;
  static constexpr bool kClamps = true;
  static SAFE_OPS_INLINE Bounds bounds(const Call& call) { return {call.a, call.b}; }
  SAFE_OPS_APPLY {
    e.bit = !((e.x <= e.a) | (e.x >= e.b));
    e.x = e.x < e.a ? e.a : e.x;
    e.x = e.x > e.b ? e.b : e.x;
  }
};
struct AddRelu : Activation {
  static constexpr char kName[] = "add_relu";
  using Backward = Select;
  static constexpr bool kBinary = true;
  SAFE_OPS_APPLY {
    e.x = e.x + e.other;
    Relu::apply(e);
  }
};
struct ReluDropout : Activation {
  static constexpr char kName[] = "relu_dropout";
  using Backward = SelectScaled;
  static constexpr Gate kGate = Gate::kPass;
  SAFE_OPS_APPLY {
    const auto kept = e.bit;
    const auto scale = kept ? e.b : e.zero;
    Relu::apply(e);
    e.x = e.x * scale;
    e.bit = e.bit & kept;
  }
};

// No mask can hold the slope of a smooth activation, so it runs only after a norm. It
// gives its value at z, and a gradient times its slope there. M is the device's
// arithmetic: ScalarMath or VectorMath.
struct Smooth : Formula {
  using Backward = Copy;
  static constexpr bool kSmooth = true;
};

#define SAFE_OPS_CURVE        \
  template <class M, class V> \
  static SAFE_OPS_INLINE V

struct Silu : Smooth {
  static constexpr char kName[] = "silu";
  SAFE_OPS_CURVE value(V z) { return M::quotient(z, M::splat(1) + M::exp(-z)); }
  SAFE_OPS_CURVE gate(V grad, V z) {
    const V one = M::splat(1), sigmoid = M::quotient(one, one + M::exp(-z));
    return grad * sigmoid * M::fma(z, one - sigmoid, one);
  }
};
struct Hardswish : Smooth {
  static constexpr char kName[] = "hardswish";
  SAFE_OPS_CURVE value(V z) {
    return z * M::clamp((z + M::splat(3)) * M::splat(1.0 / 6), V{}, M::splat(1));
  }
  SAFE_OPS_CURVE gate(V grad, V z) {
    const V three = M::splat(3);
    const V between = grad * M::fma(z, M::splat(1.0 / 3), M::splat(0.5));
    // At a NaN, stock passes the gradient on a GPU, and gives NaN on a CPU.
    if constexpr (M::kIsGpu) return z <= -three ? V{} : z < three ? between : grad;
    return z <= -three ? V{} : z >= three ? grad : between;
  }
};
struct Gelu : Smooth {
  static constexpr char kName[] = "gelu";
  SAFE_OPS_CURVE value(V z) { return z * M::normal_cdf(z); }
  SAFE_OPS_CURVE gate(V grad, V z) {
    const V density = M::exp(z * z * M::splat(-0.5)) * M::splat(0.3989422804014327);
    return grad * M::fma(z, density, M::normal_cdf(z));
  }
};
// This is z * sigmoid(z * cubic(z, 1)). The derivative of that argument is cubic(z, 3).
struct GeluTanh : Smooth {
  static constexpr char kName[] = "gelu_tanh";
  SAFE_OPS_CURVE cubic(V z, int factor) {
    constexpr double kScale = 1.5957691216057308;  // 2 * sqrt(2 / pi)
    return M::fma(z * z, M::splat(factor * 0.044715 * kScale), M::splat(kScale));
  }
  SAFE_OPS_CURVE value(V z) { return z / (M::splat(1) + M::exp(-z * cubic<M>(z, 1))); }
  SAFE_OPS_CURVE gate(V grad, V z) {
    const V one = M::splat(1), e = M::exp(-z * cubic<M>(z, 1));
    const V sigmoid = one / (one + e);
    const V rest = z > V{} ? e * sigmoid : one - sigmoid;  // Nothing cancels.
    return grad * M::fma(z * sigmoid * rest, cubic<M>(z, 3), sigmoid);
  }
};
// With e = exp(z) and n = e * (e + 2), this is z * n / (n + 2).
struct Mish : Smooth {
  static constexpr char kName[] = "mish";
  // Above this bound that fraction rounds to 1, and n would soon overflow.
  SAFE_OPS_CURVE capped(V z) { return z > M::splat(21) ? M::splat(21) : z; }
  SAFE_OPS_CURVE value(V z) {
    const V two = M::splat(2), e = M::exp(capped<M>(z)), n = e * (e + two);
    return z * (n / (n + two));
  }
  SAFE_OPS_CURVE gate(V grad, V z) {
    const V one = M::splat(1), two = M::splat(2), e = M::exp(capped<M>(z));
    const V n = e * (e + two), r = one / (n + two);
    return grad * M::fma(M::splat(4) * capped<M>(z) * (e * r), (e + one) * r, n * r);
  }
};

// Every activation of one input can follow a norm, and Copy stands for none.
template <class F>
constexpr bool kFollowsNorm =
    F::kSmooth || F::kClamps || (F::kSetsBit && !F::kBinary && F::kGate == Gate::kNone);

// NVRTC has no standard library.
template <class, class>
constexpr bool kIsSame = false;
template <class F>
constexpr bool kIsSame<F, F> = true;

template <class... Fs>
struct FormulaList {
  static constexpr int kCount = sizeof...(Fs);

  template <class F>
  static SAFE_OPS_INLINE constexpr int code() {
    int index = 0;
    (void)((kIsSame<F, Fs> || (++index, false)) || ...);
    return index;
  }

  // These call visit(F{}) with the formula that has this code, if the elementwise loops
  // run it, or if it can follow a norm.
  template <class Visit>
  static void with_map(int code, Visit&& visit) {
    (visit_if<!Fs::kSmooth, Fs>(code, visit), ...);
  }
  SAFE_OPS_ANY_CALLER
  template <class Visit>
  static SAFE_OPS_INLINE void with_activation(int code, Visit&& visit) {
    (void)(visit_if<kFollowsNorm<Fs>, Fs>(code, visit) || ...);
  }

  static SAFE_OPS_INLINE bool is_smooth(int given) {
    return ((Fs::kSmooth && given == code<Fs>()) || ...);
  }
  static SAFE_OPS_INLINE bool clamps(int given) {
    return ((Fs::kClamps && given == code<Fs>()) || ...);
  }

 private:
  SAFE_OPS_ANY_CALLER
  template <bool kFits, class F, class Visit>
  static SAFE_OPS_INLINE bool visit_if(int given, Visit& visit) {
    if constexpr (kFits)
      if (given == code<F>()) return visit(F{}), true;
    return false;
  }
};

// The one table. A formula's code is its place here, and Python knows it by its name.
using Formulas = FormulaList<Select, Leak, Dropout, SelectScaled, Copy, MaskedFill,
                             Relu, LeakyRelu, Threshold, Hardtanh, AddRelu, ReluDropout,
                             Silu, Hardswish, Gelu, GeluTanh, Mish>;
constexpr Call kNoActivation{Formulas::code<Copy>(), 0, 0};

// argmax takes the first of equal values and the first NaN.
template <class W>
SAFE_OPS_INLINE bool beats_in_argmax(W value, W best) {
  return !(value <= best) & (best == best);
}

int32_t integer_like(float);
int64_t integer_like(double);

// An integer of the same width that orders as the value does, with every NaN highest.
template <class T>
SAFE_OPS_INLINE auto ranking_key(T element) {
  using Key = decltype(integer_like(Wide<T>{}));
  constexpr Key kHighest = Key(~uint64_t{0} >> (65 - 8 * sizeof(Key)));
  const Wide<T> value = widen(element);
  // A denormal equals zero where the processor is set to flush them.
  const Key bits = bit_cast<Key>(value), magnitude = value == 0 ? 0 : bits & kHighest;
  return value != value ? kHighest : bits < 0 ? -magnitude : magnitude;
}

// Max pooling takes the first of equal values and the last NaN.
template <class W>
SAFE_OPS_INLINE auto beats_in_pool(W value, W best) {
  return (value > best) | (value != value);
}

}  // namespace safe_ops
