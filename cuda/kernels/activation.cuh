#ifndef TFBS_CUDA_KERNELS_ACTIVATION_CUH_
#define TFBS_CUDA_KERNELS_ACTIVATION_CUH_

#include "cuda/kernels/ptx.cuh"

namespace tfbs::cuda {

inline constexpr float kLog2E = 1.4426950409f;

// Passes a NaN on.
TFBS_DEVICE float Relu(float z) { return z < 0 ? 0 : z; }
TFBS_DEVICE float Relu6(float z) { return z > 6 ? 6 : Relu(z); }
TFBS_DEVICE float Sigmoid(float z) { return __fdividef(1, 1 + Exp2(-kLog2E * z)); }
// erfc keeps the precision of the left tail, where 1 + erf cancels.
TFBS_DEVICE float NormalCdf(float z) { return 0.5f * erfcf(-0.7071067812f * z); }

// silu and gelu_tanh are both z times the sigmoid of an odd cubic.
struct Logit {
  float linear, cubic;

  TFBS_DEVICE explicit Logit(Activation activation)
      : linear(activation == Activation::kSilu ? 1 : kGeluLinear),
        cubic(activation == Activation::kSilu ? 0 : kGeluCubic) {}
  TFBS_DEVICE float At(float z) const { return z * (linear + cubic * Square(z)); }
  TFBS_DEVICE float Slope(float z) const { return linear + 3 * cubic * Square(z); }
  // Further out the sigmoid is flat, and an infinity would give NaN.
  TFBS_DEVICE static float Square(float z) { return fminf(z * z, 1e4f); }
};

template <int N>
TFBS_DEVICE void Activate(Activation activation, float (&z)[N]) {
  if (activation == Activation::kRelu) {
#pragma unroll
    for (float& value : z) value = Relu(value);
  } else if (activation == Activation::kRelu6) {
#pragma unroll
    for (float& value : z) value = Relu6(value);
  } else if (activation == Activation::kHardSwish) {
#pragma unroll
    for (float& value : z) value *= Relu6(value + 3) * (1.0f / 6);
  } else if (activation == Activation::kGelu) {
#pragma unroll
    for (float& value : z) value *= NormalCdf(value);
  } else if (activation != Activation::kNone) {
    const Logit logit(activation);
#pragma unroll
    for (float& value : z) value *= Sigmoid(logit.At(value));
  }
}

TFBS_DEVICE float ActivationGrad(Activation activation, float z, float dy) {
  if (activation == Activation::kRelu) return z > 0 ? dy : 0;
  if (activation == Activation::kRelu6) return z > 0 && z < 6 ? dy : 0;
  if (activation == Activation::kHardSwish) {
    return z >= 3 ? dy : z > -3 ? dy * (z * (1.0f / 3) + 0.5f) : 0;
  }
  if (activation == Activation::kGelu) {
    return dy * (NormalCdf(z) + 0.3989422804f * z * Exp2(-0.5f * kLog2E * z * z));
  }
  const Logit logit(activation);
  const float s = Sigmoid(logit.At(z));
  return dy * s * (1 + z * (1 - s) * logit.Slope(z));
}

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_KERNELS_ACTIVATION_CUH_
