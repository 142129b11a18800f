// The epilogue of the product on blocks: adds the bias, applies the activation and rounds.
#include "cpu/kernels/epilogue.h"

#include "cpu/kernels/activation.h"
#include "cpu/kernels/pack.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

template <class T>
TFBS_LOOP void FinishRowsAs(const Epilogue e, const float* bias, const float* sums, int64_t step) {
  for (int64_t row = 0; row < e.rows; ++row, sums += step) {
    const int64_t start = (e.first_row + row) * e.stride + e.first_column;
    ForVectors(e.columns, [=](int64_t i, auto n) {
      Vec z = Load(sums + i);
      if (bias) z += Load(bias + i, n);
      if (e.preactivation) Store(e.preactivation.as<T>() + start + i, z, n);
      Store(e.y.as<T>() + start + i, Activate(e.activation, z), n);
    });
  }
}

}  // namespace

void FinishRows(const Epilogue& e, const float* sums, int64_t step) {
  alignas(Vec) float bias[MatmulJob::kMaxSpan];
  if (e.bias) PackRows({e.bias, e.first_column, 0, 1, e.columns}, 1, bias, 0);
  WithType(e.y.dtype, [&](auto type) {
    FinishRowsAs<decltype(type)>(e, e.bias ? bias : nullptr, sums, step);
  });
}

void FinishColumns(const Epilogue& e, const float* sums, int64_t step) {
  alignas(Vec) float rows[kLanes * MatmulJob::kMaxSpan];
  Epilogue part = e;
  for (int64_t row = 0; row < e.rows; row += kLanes) {
    part.first_row = e.first_row + row;
    part.rows = Lanes(e.rows - row);
    PackColumns({{sums, DType::kFloat32}, row, step, e.columns, part.rows}, rows,
                MatmulJob::kMaxSpan);
    FinishRows(part, rows, MatmulJob::kMaxSpan);
  }
}

}  // namespace tfbs::cpu::TFBS_ISA
