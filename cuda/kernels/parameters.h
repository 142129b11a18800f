// What the kernel families share with their launchers.
//
// Each .cu file has a header with its parameter structs and its catalog, a macro that calls
//   X(name, parameter struct, most threads a block, fewest blocks a multiprocessor, function)
// for each kernel. The .cu file expands it to define them, and the launcher to know them.
#ifndef TFBS_CUDA_KERNELS_PARAMETERS_H_
#define TFBS_CUDA_KERNELS_PARAMETERS_H_

#include "cuda/kernels/formats.h"

#define TFBS_FOR_16_BITS(KERNELS, X) KERNELS(X, f16, Half) KERNELS(X, bf16, BFloat16)
#define TFBS_FOR_DTYPES(KERNELS, X) KERNELS(X, f32, float) TFBS_FOR_16_BITS(KERNELS, X)

namespace tfbs::cuda {

TFBS_INLINE constexpr bool Contains(const char* text, const char* part) {
  for (; *text; ++text) {
    int n = 0;
    while (part[n] && text[n] == part[n]) ++n;
    if (!part[n]) return true;
  }
  return false;
}

// Whether a kernel can be launched on a compute capability. Turing, which has neither bfloat16 nor
// TF32 tensor cores and little shared memory, is the only one to differ.
TFBS_INLINE constexpr bool RunsOn(const char* name, int capability) {
  if (Contains(name, "bf16fma")) return capability < 80;
  const bool multiplies = Contains(name, "tall") || Contains(name, "short") ||
                          Contains(name, "gather") || Contains(name, "chunked");
  return capability >= 80 ||
         !(Contains(name, "resident") || Contains(name, "tall64") || Contains(name, "tall32") ||
           Contains(name, "tf32") || (multiplies && Contains(name, "bf16")));
}

// Two halves, each with room for four values from each of 16 warps.
inline constexpr int kTeamScratchBytes = 512;

// Sums over all but the middle axis of [outer, width, inner]. The outer * inner positions are cut
// into parts. Within a part, `lanes` threads share a feature and take turns at its positions.
struct ColumnGrid {
  int64_t outer, width, inner;
  int64_t parts, positions_per_part, blocks_per_part;
  int lanes;
  float* partials[3];  // each [parts, width], or null
};

// Division by a number that is fixed for a launch, for dividends below 2^31.
struct Divisor {
  uint32_t value = 1, multiplier = 1, shift = 0;

  Divisor() = default;
  TFBS_INLINE explicit Divisor(uint32_t divisor) : value(divisor) {
    while ((uint64_t{1} << shift) < divisor) ++shift;
    multiplier = (((uint64_t{1} << shift) - divisor) << 32) / divisor + 1;
  }

  TFBS_INLINE uint32_t Quotient(uint32_t n) const {
    return (static_cast<uint32_t>(uint64_t{n} * multiplier >> 32) + n) >> shift;
  }

  // Returns the remainder, and leaves the quotient in n.
  TFBS_INLINE int Split(int& n) const {
    const int whole = n;
    n = Quotient(whole);
    return whole - n * value;
  }
};

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_KERNELS_PARAMETERS_H_
