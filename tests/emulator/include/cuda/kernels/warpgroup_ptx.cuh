// Takes the place of the real warpgroup_ptx.cuh. A warp does its own 16 rows, by way of the
// emulated ldmatrix and mma.sync, and sees the result only after its wait. A missing fence does not
// show.
#ifndef TFBS_CUDA_KERNELS_WARPGROUP_PTX_CUH_
#define TFBS_CUDA_KERNELS_WARPGROUP_PTX_CUH_

#include "cuda/kernels/ptx.cuh"

namespace tfbs::cuda {

inline bool HasWarpgroupMma() { return simt::current.chip == 90; }
inline void PublishToWarpgroups() {}
inline void BeginWarpgroupMmas() {}
inline void CommitWarpgroupMmas() { simt::CommitHeld(); }
template <int kPending>
void WaitForWarpgroupMmas() {
  simt::WaitForHeld(kPending);
}
template <class Registers>
void Pin(Registers&) {}

// The address of 16 bytes of a row, under a descriptor with the 128-byte swizzle.
inline const char* Described(uint64_t descriptor, int row, int chunk) {
  if (descriptor >> 62 != 1) simt::Fault("only the 128-byte swizzle is emulated");
  const auto field = [&](int shift) { return (descriptor >> shift & 0x3FFF) * 16; };
  const uint32_t at =
      field(0) + row / 8 * field(32) + row % 8 * 128 + chunk / 8 * field(16) + chunk % 8 * 16;
  return SharedMemory() + (at ^ (at >> 7 & 7) << 4);
}

template <int kJ>
auto& HeldBack(float (&sums)[kJ][4]) {
  return *reinterpret_cast<float (*)[kJ][4]>(simt::HoldBack(sums[0], 4 * kJ));
}

template <bool kAdds, class T>
void WarpgroupMma(T, float (&sums)[8][4], uint64_t a, uint64_t b) {
  auto& c = HeldBack(sums);
  const int lane = threadIdx.x % 32;
  uint32_t left[4], right[4];
  LoadMatrices<false>(left, Described(a, threadIdx.x % 128 / 32 * 16 + lane % 16, lane / 16));
  if (!kAdds) __builtin_memset(c, 0, sizeof(c));
  for (int j = 0; j < 8; j += 2) {
    LoadMatrices<false>(right, Described(b, 8 * j + lane / 16 * 8 + lane % 8, lane / 8 % 2));
    Mma(T{}, c[j], left, right[0], right[1]);
    Mma(T{}, c[j + 1], left, right[2], right[3]);
  }
}

template <class T, int kJ>
void WarpgroupMma(T, float (&sums)[kJ][4], const uint32_t (&a)[4], uint64_t b) {
  auto& c = HeldBack(sums);
  const int lane = threadIdx.x % 32;
  for (int j = 0; j < kJ; j += 2) {
    uint32_t right[4];
    LoadMatrices<true>(right, Described(b, lane % 16, j + lane / 16));
    Mma(T{}, c[j], a, right[0], right[1]);
    Mma(T{}, c[j + 1], a, right[2], right[3]);
  }
}

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_KERNELS_WARPGROUP_PTX_CUH_
