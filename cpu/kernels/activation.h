// The activations and their slopes.
#ifndef TFBS_CPU_KERNELS_ACTIVATION_H_
#define TFBS_CPU_KERNELS_ACTIVATION_H_

#include "cpu/simd/simd.h"

namespace tfbs::cpu::TFBS_ISA {

// The coefficients are in falling order of degree.
template <class... Rest>
TFBS_INLINE Vec Polynomial(Vec x, float first, Rest... rest) {
  Vec sum = Splat(first);
  ((sum = Fma(sum, x, Splat(rest))), ...);
  return sum;
}

// Adding this rounds to an integer n, and leaves the biased exponent of 2^n in the low bits.
constexpr float kExponentRounder = 0x1.8p23f + 127;
constexpr float kLog2OfE = 1.44269504f;

// 2^n from that sum, for n from -126 on. For 128 it is infinite.
TFBS_INLINE Vec PowerOfTwo(Vec rounded) { return Vec(Bits(rounded) << 23); }

// e^x for x <= 0, and 0 where that is subnormal. NaN passes.
TFBS_INLINE Vec ExpOfNegative(Vec x) {
  const Vec rounded = Fma(x, Splat(kLog2OfE), Splat(kExponentRounder));
  const Vec n = rounded - kExponentRounder;
  // ln 2 in two parts, the first of which multiplies n exactly.
  const Vec r = Fma(n, Splat(-1.42860682e-6f), Fma(n, Splat(-0.693145752f), x));
  const Vec fraction =
      Polynomial(r, 0.00139411184f, 0.00836916294f, 0.0416663528f, 0.166665051f, 0.5f, 1.0f, 1.0f);
  return x < -87.0f ? Vec{} : fraction * PowerOfTwo(rounded);
}

// The Gaussian bell, e^(-x^2 / 2).
TFBS_INLINE Vec Bell(Vec x) { return ExpOfNegative(x * x * -0.5f); }

// The normal distribution function, given Bell(x). The polynomial is a least-squares fit of the
// tail over the bell, with a relative error under 3e-7.
TFBS_INLINE Vec NormalCdf(Vec x, Vec bell) {
  const Vec t = 1.0f / Fma(Abs(x), Splat(0.25f), Splat(1));
  const Vec tail =
      bell * t *
      Polynomial(t, 0.0238534005f, -0.144319524f, 0.279807244f, -0.188495075f, 0.190737245f,
                 0.0372458883f, 0.102733265f, 0.0986469452f, 0.0997904896f);
  return x < 0.0f ? tail : 1.0f - tail;
}

// Near zero the quotient would cancel, so there it is the Taylor series.
TFBS_INLINE Vec Tanh(Vec x) {
  const Vec e = ExpOfNegative(Abs(x) * -2.0f), far = (1.0f - e) / (1.0f + e);
  const Vec near = x * Polynomial(x * x, 62 / 2835.0f, -17 / 315.0f, 2 / 15.0f, -1 / 3.0f, 1.0f);
  return Abs(x) < 0.25f ? near : x < 0.0f ? -far : far;
}

TFBS_INLINE Vec GeluLogit(Vec z) { return z * Fma(z * z, Splat(kGeluCubic), Splat(kGeluLinear)); }

// These three give NaN for NaN.
TFBS_INLINE Vec Clamp(Vec x, Vec least, Vec most) { return AtMost(AtLeast(x, least), most); }
TFBS_INLINE Vec Relu(Vec x) { return AtLeast(x, Vec{}); }
TFBS_INLINE Vec Relu6(Vec x) { return Clamp(x, Vec{}, Splat(6)); }

TFBS_INLINE Vec LeakyRelu(Vec x, Vec slope) { return x > 0.0f ? x : x * slope; }

// e^-x is 2^n 2^r, and 2^r is its Pade approximant of degree 3, (even + r odd) / (even - r odd).
// That quotient shares the sigmoid's own division, and has far fewer steps in a row than a
// polynomial.
TFBS_INLINE Vec Sigmoid(Vec x) {
  x = Clamp(x, Splat(-89), Splat(87));
  const Vec rounded = Fma(x, Splat(-kLog2OfE), Splat(kExponentRounder));
  const Vec r = Fma(x, Splat(-kLog2OfE), kExponentRounder - rounded);
  const Vec even = Polynomial(r * r, 0.0480453014f, 1.0f);
  const Vec odd = Polynomial(r * r, 0.00277520543f, 0.346573590f);
  const Vec numerator = Fma(r, odd, even), denominator = Fma(-r, odd, even);
  return denominator / Fma(numerator, PowerOfTwo(rounded), denominator);
}

// Near zero e^x - 1 would cancel, so there it is the Taylor series.
TFBS_INLINE Vec Elu(Vec x) {
  const Vec near = x * Polynomial(x, 1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1.0f);
  return x >= 0.0f ? x : x > -0.25f ? near : ExpOfNegative(x) - 1.0f;
}

// log(1 + e) is 2 atanh(e / (2 + e)), whose series is short for e up to 1.
TFBS_INLINE Vec Softplus(Vec x) {
  const Vec e = ExpOfNegative(-Abs(x)), s = e / (2.0f + e);
  const Vec series =
      Polynomial(s * s, 2 / 13.0f, 2 / 11.0f, 2 / 9.0f, 2 / 7.0f, 2 / 5.0f, 2 / 3.0f, 2.0f);
  return Fma(s, series, Relu(x));
}

// Calls `loop` with a function from a vector to its activation, so that the loop has no branch.
template <class Loop>
TFBS_INLINE auto WithActivation(Activation activation, Loop loop) {
  switch (activation) {
    case Activation::kNone:
      return loop([](Vec z) { return z; });
    case Activation::kRelu:
      return loop([](Vec z) { return Relu(z); });
    case Activation::kRelu6:
      return loop([](Vec z) { return Relu6(z); });
    case Activation::kHardSwish:
      return loop([](Vec z) { return z * (Relu6(z + 3.0f) * (1.0f / 6)); });
    case Activation::kGelu:
      return loop([](Vec z) { return z * NormalCdf(z, Bell(z)); });
    case Activation::kSilu:
      return loop([](Vec z) { return z * Sigmoid(z); });
    default:
      return loop([](Vec z) { return z * Sigmoid(GeluLogit(z)); });
  }
}

TFBS_INLINE Vec Activate(Activation activation, Vec z) {
  return WithActivation(activation, [z](auto activate) { return activate(z); });
}

// An activation in two parts: a clamp, which a microkernel can apply in its registers, and the
// rest.
struct ActivationAsClamp {
  TFBS_INLINE explicit ActivationAsClamp(Activation activation) {
    const bool is_relu = activation == Activation::kRelu || activation == Activation::kRelu6;
    least = is_relu ? 0 : -__builtin_inff();
    most = activation == Activation::kRelu6 ? 6 : __builtin_inff();
    rest = is_relu ? Activation::kNone : activation;
  }

  float least, most;
  Activation rest;
};

// On `rows` rows of `size` floats, which start `stride` floats apart.
TFBS_LOOP inline void ActivateInPlace(Activation activation, float* y, int64_t size,
                                      int64_t rows = 1, int64_t stride = 0) {
  if (size == stride) size *= rows, rows = 1;
  WithActivation(activation, [=](auto activate) {
    for (int64_t row = 0; row < rows; ++row) {
      float* const own = y + row * stride;
      ForVectors(size, [=](int64_t i, auto n) { Store(own + i, activate(Load(own + i, n)), n); });
    }
  });
}

// Applies to such rows what a convolution's clamp has left: the rest of its activation, and any
// slopes of a leaky relu. The rows start at this channel.
TFBS_INLINE void ActivateAfterClamp(const ActivationAsClamp& clamp, Input slopes, int64_t channel,
                                    float* y, int64_t size, int64_t rows, int64_t stride) {
  if (clamp.rest != Activation::kNone) ActivateInPlace(clamp.rest, y, size, rows, stride);
  if (!slopes) return;
  ForVectors(size, [=](int64_t i, auto n) {
    const Vec slope = Load(slopes.as<const float>() + channel + i, n);
    for (int64_t row = 0, at = i; row < rows; ++row, at += stride) {
      Store(y + at, LeakyRelu(Load(y + at, n), slope), n);
    }
  });
}

// dy times the slope at z, for any activation but kNone.
TFBS_INLINE Vec ActivationGrad(Activation activation, Vec z, Vec dy) {
  if (activation == Activation::kRelu) return z > 0.0f ? dy : Vec{};
  if (activation == Activation::kRelu6) return z > 0.0f && z < 6.0f ? dy : Vec{};
  if (activation == Activation::kHardSwish) {
    return z >= 3.0f ? dy : z > -3.0f ? dy * Fma(z, Splat(1.0f / 3), Splat(0.5f)) : Vec{};
  }
  if (activation == Activation::kGelu) {
    const Vec bell = Bell(z);
    return dy * Fma(z * bell, Splat(0.398942280f), NormalCdf(z, bell));
  }
  if (activation == Activation::kGeluTanh) {
    const Vec s = Sigmoid(GeluLogit(z));
    const Vec square = Abs(z) < 100.0f ? z * z : Vec{};  // further out, s (1 - s) is zero
    return dy * Fma(z * s * (1.0f - s), Fma(square, Splat(3 * kGeluCubic), Splat(kGeluLinear)), s);
  }
  const Vec s = Sigmoid(z);
  return dy * Fma(z * s, 1.0f - s, s);
}

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_ACTIVATION_H_
