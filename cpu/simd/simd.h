// The vector layer that kernels are written on. TFBS_SIMD_HEADER supplies the instruction set's
// share: kRegisters, kTileVectors, Fma, Sqrt, the conversions, and Read and Write of a part.
#ifndef TFBS_CPU_SIMD_SIMD_H_
#define TFBS_CPU_SIMD_SIMD_H_

#include <utility>

#include TFBS_SIMD_HEADER

namespace tfbs::cpu::TFBS_ISA {

// The 16-bit element types. They exist only in memory: Load and Store convert from and to float32.
enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

// Calls visit(T{}) with the element type of a floating-point dtype.
template <class Visit>
TFBS_INLINE auto WithType(DType dtype, Visit visit) {
  if (dtype == DType::kFloat32) return visit(float{});
  return dtype == DType::kBFloat16 ? visit(BFloat16{}) : visit(Float16{});
}

// std::min and std::max would each be one symbol for all builds, and the linker could pick the copy
// of an instruction set that this processor lacks.
template <class T>
TFBS_INLINE constexpr T Min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
TFBS_INLINE constexpr T Max(T a, T b) {
  return a > b ? a : b;
}

// A count of lanes is Full, or an int from 0 to kLanes. Lanes past it load as zero.
struct Full {};
TFBS_INLINE int Lanes(int64_t left) { return left < kLanes ? left : kLanes; }

// Calls visit(index, count) on each vector of `size` elements.
template <class Visit>
TFBS_INLINE void ForVectors(int64_t size, Visit visit) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) visit(i, Full{});
  if (i < size) visit(i, static_cast<int>(size - i));
}

template <class V>
TFBS_INLINE void Read(const void* from, Full, V& v) {
  __builtin_memcpy(&v, from, sizeof v);
}
template <class V>
TFBS_INLINE void Write(void* to, Full, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

template <class V, class Count>
TFBS_INLINE V LoadRaw(const void* from, Count count) {
  V v;
  Read(from, count, v);
  return v;
}

template <class Count = Full>
TFBS_INLINE Vec Load(const float* from, Count count = {}) {
  return LoadRaw<Vec>(from, count);
}
template <class Count = Full>
TFBS_INLINE Vec Load(const Float16* from, Count count = {}) {
  return FromFloat16(LoadRaw<Shorts>(from, count));
}
template <class Count = Full>
TFBS_INLINE Vec Load(const BFloat16* from, Count count = {}) {
  return Vec(Widen(LoadRaw<Shorts>(from, count)) << 16);
}

template <class Count = Full>
TFBS_INLINE void Store(float* to, Vec v, Count count = {}) {
  Write(to, count, v);
}
template <class Count = Full>
TFBS_INLINE void Store(Float16* to, Vec v, Count count = {}) {
  Write(to, count, ToFloat16(v));
}
template <class Count = Full>
TFBS_INLINE void Store(BFloat16* to, Vec v, Count count = {}) {
  Write(to, count, ToBFloat16(v));
}

// For loops that are too cold to be compiled once per dtype.
template <class Count>
TFBS_INLINE Vec Load(Input from, int64_t index, Count count) {
  if (from.dtype == DType::kFloat32) return Load(from.as<const float>() + index, count);
  if (from.dtype == DType::kBFloat16) return Load(from.as<const BFloat16>() + index, count);
  return Load(from.as<const Float16>() + index, count);
}
template <class Count>
TFBS_INLINE void Store(Output to, int64_t index, Vec v, Count count) {
  if (to.dtype == DType::kFloat32) return Store(to.as<float>() + index, v, count);
  if (to.dtype == DType::kBFloat16) return Store(to.as<BFloat16>() + index, v, count);
  Store(to.as<Float16>() + index, v, count);
}

// The address need not be valid.
TFBS_INLINE void Prefetch(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes));
}

// For memory that will be written. After a plain prefetch, the store would still have to wait until
// other cores have given up their copies.
TFBS_INLINE void PrefetchToWrite(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes), 1);
}

TFBS_INLINE void PrefetchToL2(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

using LaneIndices = std::make_integer_sequence<int, kLanes>;

template <int... kLane>
TFBS_INLINE Ints Iota(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}
TFBS_INLINE Ints Iota() { return Iota(LaneIndices{}); }

// Zeroes the lanes past the count.
TFBS_INLINE Vec Keep(Vec v, Full) { return v; }
TFBS_INLINE Vec Keep(Vec v, int count) { return Iota() < count ? v : Vec{}; }

TFBS_INLINE Vec Abs(Vec v) { return Vec(Bits(v) & 0x7FFFFFFF); }

// A NaN in `v` stays NaN. The asm is there because GCC would compare and blend, where x86 has one
// instruction for each.
#if defined(__AVX2__) && !defined(TFBS_PLAIN_DOT)
TFBS_INLINE Vec AtLeast(Vec v, Vec least) {
  asm("vmaxps %0, %1, %0" : "+v"(v) : "v"(least));
  return v;
}
TFBS_INLINE Vec AtMost(Vec v, Vec most) {
  asm("vminps %0, %1, %0" : "+v"(v) : "v"(most));
  return v;
}
#else
TFBS_INLINE Vec AtLeast(Vec v, Vec least) { return v < least ? least : v; }
TFBS_INLINE Vec AtMost(Vec v, Vec most) { return v > most ? most : v; }
#endif

// Lane i of the result is lane Pattern::From(i) of a and b laid end to end.
template <class Pattern, int... kLane>
TFBS_INLINE Vec Shuffle(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::From(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{Pattern::From(kLane)...});
#endif
}

// The even (kOdd = 0) or odd runs of kRun lanes, from a and b in turn.
template <int kRun, int kOdd>
struct Runs {
  static constexpr int From(int i) { return (i & kRun ? kLanes + i - kRun : i) + kOdd * kRun; }
};

template <int kRun>
struct SwappedRuns {
  static constexpr int From(int i) { return i ^ kRun; }
};

// All lanes combined, in a fixed order.
template <int kRun = kLanes / 2, class Combine>
TFBS_INLINE float Fold(Vec v, Combine combine) {
  v = combine(v, Shuffle<SwappedRuns<kRun>>(v, v, LaneIndices{}));
  if constexpr (kRun > 1) return Fold<kRun / 2>(v, combine);
  return v[0];
}

TFBS_INLINE float Sum(Vec v) {
  return Fold(v, [](Vec a, Vec b) { return a + b; });
}

// With a smaller kSide, it transposes each square of that side in the first rows.
template <int kSide = kLanes, int kRun = kSide / 2>
TFBS_INLINE void Transpose(Vec (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) {
    if (i & kRun) continue;
    const Vec a = rows[i], b = rows[i + kRun];
    rows[i] = Shuffle<Runs<kRun, 0>>(a, b, LaneIndices{});
    rows[i + kRun] = Shuffle<Runs<kRun, 1>>(a, b, LaneIndices{});
  }
  if constexpr (kRun > 1) Transpose<kSide, kRun / 2>(rows);
}

// Lane i is the lanes of rows[i] combined. The rows are overwritten.
template <int kRun = kLanes / 2, class Combine>
TFBS_INLINE Vec FoldEach(Vec (&rows)[kLanes], Combine combine) {
#pragma GCC unroll 16
  for (int i = 0; i < kRun; ++i) {
    rows[i] = combine(Shuffle<Runs<kRun, 0>>(rows[i], rows[i + kRun], LaneIndices{}),
                      Shuffle<Runs<kRun, 1>>(rows[i], rows[i + kRun], LaneIndices{}));
  }
  if constexpr (kRun > 1) return FoldEach<kRun / 2>(rows, combine);
  return rows[0];
}

TFBS_INLINE Vec SumEach(Vec (&rows)[kLanes]) {
  return FoldEach(rows, [](Vec a, Vec b) { return a + b; });
}

}  // namespace tfbs::cpu::TFBS_ISA

// Keeps an optional stage out of the way of a hot loop that runs without it, or the reverse.
#define TFBS_RARELY(condition) __builtin_expect(static_cast<bool>(condition), 0)
#define TFBS_MOSTLY(condition) __builtin_expect(static_cast<bool>(condition), 1)

// A hot loop nest: compiled on its own, with every lambda and helper inlined into it.
#define TFBS_LOOP __attribute__((noinline, flatten))

#endif  // TFBS_CPU_SIMD_SIMD_H_
