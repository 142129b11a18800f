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

// The usual case of FinishColumns: whole squares of float32, which are transposed in the registers.
TFBS_LOOP void FinishSquares(const Epilogue e, const float* sums, int64_t step) {
  for (int64_t row = 0; row < e.rows; row += kLanes) {
    const int64_t start = (e.first_row + row) * e.stride + e.first_column;
    for (int64_t column = 0; column < e.columns; column += kLanes) {
      Vec square[kLanes];
      const float* from = sums + column * step + row;
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i, from += step) square[i] = Load(from);
      Transpose(square);
      if (e.bias) {
        const Vec bias = Load(e.bias, e.first_column + column, Full{});
#pragma GCC unroll 16
        for (Vec& z : square) z += bias;
      }
      float* to = (e.preactivation ? e.preactivation : e.y).as<float>() + start + column;
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i, to += e.stride) Store(to, square[i]);
    }
    if (e.activation == Activation::kNone && !e.preactivation) continue;
    const float* z = (e.preactivation ? e.preactivation : e.y).as<const float>() + start;
    float* y = e.y.as<float>() + start;
    WithActivation(e.activation, [&](auto activate) {
      for (int i = 0; i < kLanes; ++i, z += e.stride, y += e.stride) {
        for (int64_t j = 0; j < e.columns; j += kLanes) Store(y + j, activate(Load(z + j)));
      }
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
  if (e.y.dtype == DType::kFloat32 && e.rows % kLanes == 0 && e.columns % kLanes == 0) {
    return FinishSquares(e, sums, step);
  }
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
