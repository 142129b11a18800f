// Takes the place of the real ptx.cuh when the kernels are compiled for the emulator.
#ifndef TFBS_CUDA_KERNELS_PTX_CUH_
#define TFBS_CUDA_KERNELS_PTX_CUH_

#include "cuda/kernels/formats.h"
#include "tests/emulator/simt/builtins.h"

#define TFBS_DEVICE inline

#define TFBS_DEFINE_KERNEL(name, Parameters, max_threads, min_blocks, ...)     \
  static const ::simt::Kernel name(#name, max_threads, [](const void* bytes) { \
    __VA_ARGS__(*static_cast<const Parameters*>(bytes));                       \
  });

namespace tfbs::cuda {

using simt::HalfToFloat;

inline char* SharedMemory() { return simt::current.shared; }

inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<const char*>(pointer) - SharedMemory();
}

inline uint32_t PackPair(Half, float low, float high) {
  return simt::FloatToHalf(low) | simt::FloatToHalf(high) << 16;
}

// Older chips round in software, and so they do here.
inline uint32_t PackPair(BFloat16, float low, float high) {
  if (simt::current.chip < 80) {
    return RoundToBFloat16(__float_as_uint(low)) | RoundToBFloat16(__float_as_uint(high)) << 16;
  }
  return simt::FloatToBFloat16(low) | simt::FloatToBFloat16(high) << 16;
}

inline uint32_t PackFloat8Pair(float low, float high) {
  if (simt::current.chip < 89) {
    return RoundToFloat8(__float_as_uint(low)) | RoundToFloat8(__float_as_uint(high)) << 8;
  }
  return simt::FloatToFloat8(low) | simt::FloatToFloat8(high) << 8;
}

inline float Exp2(float x) { return x < -126 ? 0 : exp2f(x); }

inline void StoreGlobal(uint4* address, uint4 value) { *address = value; }
inline void Prefetch(const void*) {}

template <bool kReused = false>
void CopyAsync(void* shared, const void* global, bool valid) {
  simt::CopyAsync(shared, global, valid);
}

inline void CommitCopies() { simt::CommitGroup(); }

template <int kPending>
void WaitForCopies() {
  simt::WaitForGroups(kPending);
}

template <bool kTranspose>
void LoadMatrices(uint32_t (&r)[4], const void* row) {
  simt::LoadMatrices(kTranspose, r, row);
}

inline simt::Format FormatOf(Half) { return simt::Format::kHalf; }
inline simt::Format FormatOf(BFloat16) { return simt::Format::kBFloat16; }
inline simt::Format FormatOf(float) { return simt::Format::kTf32; }

template <class T>
void Mma(T, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  simt::Mma(FormatOf(T{}), c, a, b0, b1);
}

using simt::MmaInt8;

inline uint32_t RoundToTf32(uint32_t bits) {
  const uint32_t half = simt::current.chip >= 90 ? 0xFFF + (bits >> 13 & 1) : 0x1000;
  return (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFFE000 : (bits + half) & 0xFFFFE000;
}

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_KERNELS_PTX_CUH_
