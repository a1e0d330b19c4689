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
};
struct Gated : Formula {
  static constexpr Gate kGate = Gate::kPass;
};
struct Activation : Formula {
  static constexpr bool kSetsBit = true;
  static constexpr bool kAnchored = true;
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
  static constexpr bool kExact = true;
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
  static constexpr bool kExact = true;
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

template <class... Fs>
struct FormulaList {
  static constexpr int kCount = sizeof...(Fs);

  template <class F>
  static constexpr int code() {
    int index = 0;
    (void)((__is_same(F, Fs) || (++index, false)) || ...);
    return index;
  }

  // Calls visit(F{}) with the formula that has this code.
  template <class Visit>
  static void with(int code, Visit&& visit) {
    int index = 0;
    (void)((index++ == code && (visit(Fs{}), true)) || ...);
  }
};

// A formula's code is its place here. Python knows it only by its name.
using Formulas =
    FormulaList<Select, Leak, Dropout, SelectScaled, Copy, MaskedFill, Relu, LeakyRelu,
                Threshold, Hardtanh, AddRelu, ReluDropout>;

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
