// Elementwise programs (core/instruction.h): one instruction of a recurrence's cell, and all those
// of the elementwise op.
#include "cuda/kernels/activation.cuh"
#include "cuda/kernels/programs.h"
#include "cuda/kernels/vector.cuh"

namespace tfbs::cuda {

using Kind = Instruction::Kind;

// Near zero e^z - 1 would cancel, so there it is the Taylor series.
TFBS_DEVICE float Elu(float z) {
  const float near = z * (1 + z * (0.5f + z * (1.0f / 6 + z * (1.0f / 24 + z * (1.0f / 120)))));
  return z >= 0 ? z : z > -0.125f ? near : Exp2(kLog2E * z) - 1;
}

// log(1 + e) is 2 atanh(e / (2 + e)), whose series is short for e up to 1.
TFBS_DEVICE float Softplus(float z) {
  const float e = Exp2(-kLog2E * fabsf(z)), s = e / (2 + e);
  float series = 0;
#pragma unroll
  for (int power = 13; power > 0; power -= 2) series = series * (s * s) + 2.0f / power;
  return Relu(z) + s * series;
}

// A kind that does not compute gives `a`.
TFBS_DEVICE float Compute(Kind kind, float a, float b) {
  if (kind == Kind::kAdd) return a + b;
  if (kind == Kind::kSubtract) return a - b;
  if (kind == Kind::kMultiply) return a * b;
  if (kind == Kind::kDivide) return a / b;
  if (kind == Kind::kMaximum) return b > a || b != b ? b : a;
  if (kind == Kind::kMinimum) return b < a || b != b ? b : a;
  if (kind == Kind::kNegate) return -a;
  if (kind == Kind::kAbs) return fabsf(a);
  if (kind == Kind::kRelu) return Relu(a);
  if (kind == Kind::kRelu6) return Relu6(a);
  if (kind == Kind::kLeakyRelu) return a > 0 ? a : a * b;
  if (kind == Kind::kElu) return Elu(a);
  if (kind == Kind::kSoftplus) return Softplus(a);
  if (kind == Kind::kSigmoid) return Sigmoid(a);
  if (kind == Kind::kTanh) return tanhf(a);
  if (kind == Kind::kGreater) return a > b;
  if (kind == Kind::kGreaterEqual) return a >= b;
  if (kind == Kind::kIf) return a != 0 ? b : -0.0f;
  if (kind == Kind::kUnless) return a == 0 ? b : -0.0f;
  return a;
}

TFBS_DEVICE void RunInstruction(const CellParameters& p) {
  const int64_t id = int64_t{blockIdx.x} * kHelperThreads + threadIdx.x;
  if (id >= p.size) return;
  const int64_t row = id / p.units, unit = id % p.units;
  const float a = p.first.data[row * p.first.stride + unit];
  const float b = p.second.data[row * p.second.stride + unit];
  p.result[id] = p.kind == Kind::kSelect && !p.mask[row] ? b : Compute(p.kind, a, b);
}

// A thread keeps its values in shared memory, since registers cannot be indexed.
template <class T>
TFBS_DEVICE void RunProgram(const ElementwiseArgs& p) {
  const int64_t id = int64_t{blockIdx.x} * kProgramThreads + threadIdx.x;
  if (id >= p.rows * p.channels) return;
  const int64_t row = id / p.channels, channel = id % p.channels;
  float* const values = reinterpret_cast<float*>(SharedMemory()) + threadIdx.x;
  float value = 0;
  TFBS_ROLLED
  for (int i = 0; i < p.instructions; ++i) {
    const Instruction each = p.program[i];
    if (each.kind == Kind::kConstant) {
      value = p.constants[each.first * p.channels + channel];
    } else if (each.reads()) {
      const ElementwiseArgs::Operand& x = p.x[each.first];
      const int64_t shift = each.kind == Kind::kSwappedInput ? p.channels / 2 : 0;
      value = LoadOne<T>(x.values, x.RowFor(row) * p.channels + (channel + shift) % p.channels);
    } else {
      value = Compute(each.kind, values[each.first * kProgramThreads],
                      values[each.second * kProgramThreads]);
    }
    values[i * kProgramThreads] = value;
  }
  StoreOne<T>(p.y, id, value);
}

TFBS_PROGRAMS_KERNELS(TFBS_DEFINE_KERNEL)

}  // namespace tfbs::cuda
