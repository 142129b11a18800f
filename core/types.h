// Plain types that host and device code share. NVRTC has no standard headers.
#ifndef TFBS_CORE_TYPES_H_
#define TFBS_CORE_TYPES_H_

#ifdef __CUDACC_RTC__
using int8_t = signed char;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;
#else
#include <cstdint>
#endif

// Always inlined, so that no copy built for one instruction set can serve another's callers.
#ifdef __CUDACC__
#define TFBS_INLINE __host__ __device__ __forceinline__
#define TFBS_ROLLED _Pragma("unroll 1")  // keeps a loop that is off the hot path small
#else
#define TFBS_INLINE inline __attribute__((always_inline))
#define TFBS_ROLLED
#endif

namespace tfbs {

// kNone marks an optional tensor that is absent.
enum class DType : int32_t {
  kNone,
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt8,
  kFloat8,  // e4m3fn
  kInt32,
  kInt64,
  kBool,
};

TFBS_INLINE constexpr int SizeOf(DType dtype) {
  if (dtype == DType::kNone) return 0;
  if (dtype == DType::kInt64) return 8;
  if (dtype == DType::kFloat32 || dtype == DType::kInt32) return 4;
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16 ? 2 : 1;
}

// A dense row-major array, aligned to its element and no further. The pointer is null while
// workspace is being sized, so presence is told by the dtype.
template <class Void>
struct Array {
  Void* data = nullptr;
  DType dtype = DType::kNone;

  TFBS_INLINE explicit operator bool() const { return dtype != DType::kNone; }
  template <class T>
  TFBS_INLINE T* as() const {
    return static_cast<T*>(data);
  }
};
using Input = Array<const void>;
using Output = Array<void>;

enum class Activation : int32_t { kNone, kRelu, kGelu, kSilu, kGeluTanh, kRelu6, kHardSwish };
// (1 + tanh(u)) / 2 is the sigmoid of 2 u, which for kGeluTanh is a cubic with these coefficients.
inline constexpr float kGeluLinear = 1.5957691216f, kGeluCubic = 0.044715f * kGeluLinear;

TFBS_INLINE constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
TFBS_INLINE constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

}  // namespace tfbs

#endif  // TFBS_CORE_TYPES_H_
