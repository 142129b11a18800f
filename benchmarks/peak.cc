// Multiply-adds on registers alone, built for the machine that runs the benchmark. Each function
// returns the FLOPs that it did.
#include <cstdint>

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
// Enough independent sums to hide the latency, and few enough for the registers.
constexpr int kSums = kLanes == 8 ? 12 : 20;
using Vector = float __attribute__((vector_size(4 * kLanes)));

volatile float opaque = 0.5f;

template <typename Step>
double Repeat(int64_t count, int flops_per_lane, Step step) {
  const Vector factor = Vector{} + opaque;
  Vector sums[kSums];
  for (Vector& sum : sums) sum = Vector{} + opaque;
  for (int64_t i = 0; i < count; ++i) {
#pragma GCC unroll 20
    for (Vector& sum : sums) sum = step(sum, factor);
  }
  for (const Vector& sum : sums) {
    for (int lane = 0; lane < kLanes; ++lane) [[maybe_unused]]
      volatile float used = sum[lane];
  }
  return static_cast<double>(count) * kSums * kLanes * flops_per_lane;
}

}  // namespace

extern "C" double float32(int64_t count) {
  return Repeat(count, 2, [](Vector sum, Vector factor) { return sum * factor + factor; });
}

extern "C" double bfloat16(int64_t count) {
#ifdef __AVX512BF16__
  return Repeat(count, 4, [](Vector sum, Vector factor) -> Vector {
    const auto pairs = reinterpret_cast<__m512bh>(factor);
    return _mm512_dpbf16_ps(sum, pairs, pairs);
  });
#else
  return float32(count);
#endif
}
