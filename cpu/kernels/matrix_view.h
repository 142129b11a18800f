// Copies between a MatrixView and a row-major float32 buffer.
#ifndef TFBS_CPU_KERNELS_MATRIX_VIEW_H_
#define TFBS_CPU_KERNELS_MATRIX_VIEW_H_

#include "cpu/kernels/strips.h"
#include "cpu/simd/simd.h"

namespace tfbs::cpu::TFBS_ISA {

// to[row * step + j] = from(row, j), and zero for the lanes that fill a row's last vector.
void Gather(Input array, const MatrixView& from, float* to, int64_t step);

// to(row, j) = from[row * step + j], plus what was there if `add`.
void Scatter(const float* from, int64_t step, Output array, const MatrixView& to, bool add);

// The weights of a piece for one tap.
TFBS_INLINE MatrixView TapWeights(const Strips& strips, const Strips::Piece& piece, int64_t tap) {
  MatrixView weights = piece.weights;
  weights.offset += tap * strips.tap_weights;
  return weights;
}

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_MATRIX_VIEW_H_
