// One instruction of a recurrence's cell, which core/recurrence_args.h describes.
#include "cuda/kernels/activation.cuh"
#include "cuda/kernels/cell.h"

namespace tfbs::cuda {

TFBS_DEVICE void RunInstruction(const CellParameters& p) {
  using Kind = CellInstruction::Kind;
  const int64_t id = int64_t{blockIdx.x} * kHelperThreads + threadIdx.x;
  if (id >= p.size) return;
  const int64_t row = id / p.units, unit = id % p.units;
  const float a = p.first.data[row * p.first.stride + unit];
  const float b = p.second.data[row * p.second.stride + unit];
  float result = a;
  if (p.kind == Kind::kAdd) result = a + b;
  if (p.kind == Kind::kSubtract) result = a - b;
  if (p.kind == Kind::kMultiply) result = a * b;
  if (p.kind == Kind::kMaximum && (b > a || b != b)) result = b;
  if (p.kind == Kind::kMinimum && (b < a || b != b)) result = b;
  if (p.kind == Kind::kSelect && !p.mask[row]) result = b;
  if (p.kind == Kind::kSigmoid) result = Sigmoid(a);
  if (p.kind == Kind::kTanh) result = tanhf(a);
  p.result[id] = result;
}

TFBS_CELL_KERNELS(TFBS_DEFINE_KERNEL)

}  // namespace tfbs::cuda
