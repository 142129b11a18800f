// Copies between tensors and the float32 buffers of the tile routine.
#ifndef TFBS_CPU_KERNELS_PACK_H_
#define TFBS_CPU_KERNELS_PACK_H_

#include "cpu/simd/simd.h"

namespace tfbs::cpu::TFBS_ISA {

// A rectangle of a row-major array.
struct Window {
  Input array;
  int64_t offset, stride;  // in elements
  int64_t rows, columns;
};

// Brings a window into L2. No prefetcher would follow its rows, which lie far apart.
void PrefetchWindow(const Window& window);

// to[row * step + column] = from[row, column] * scale.
void PackRows(const Window& from, float scale, float* to, int64_t step);

// to[row / 2 * step + column] = two rows of bfloat16 in one word. An odd last row pairs with zero.
void PackRowPairs(const Window& from, float* to, int64_t step);

// to[column * step + row] = from[row, column], and zero for the rows that fill the last vector.
void PackColumns(const Window& from, float* to, int64_t step);

// The same for bfloat16 and an even number of columns, two of which go in one word.
void PackColumnPairs(const Window& from, float* to, int64_t step);

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_PACK_H_
