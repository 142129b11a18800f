// Copies between a Lattice and a row-major float32 buffer.
#ifndef TFBS_CPU_KERNELS_LATTICE_H_
#define TFBS_CPU_KERNELS_LATTICE_H_

#include "cpu/kernels/strips.h"
#include "cpu/simd/simd.h"

namespace tfbs::cpu::TFBS_ISA {

// to[row * step + j] = from(row, j), and zero for the lanes that fill a row's last vector.
void Gather(Input array, const Lattice& from, float* to, int64_t step);

// to(row, j) = from[row * step + j], plus what was there if `add`.
void Scatter(const float* from, int64_t step, Output array, const Lattice& to, bool add);

// The weights of a piece for one tap.
TFBS_INLINE Lattice TapWeights(const Strips& strips, const Strips::Piece& piece, int64_t tap) {
  Lattice weights = piece.weights;
  weights.offset += tap * strips.tap_weights;
  return weights;
}

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_LATTICE_H_
