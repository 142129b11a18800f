// AMX's eight matrix registers, each as 16 rows of 16 words. With TFBS_PLAIN_DOT they are plain
// code, by which tests run the kernel on any processor.
#ifndef TFBS_CPU_SIMD_AMX_H_
#define TFBS_CPU_SIMD_AMX_H_

#include "cpu/simd/dot.h"

namespace tfbs::cpu::TFBS_ISA {

static_assert(kLanes == 16);

// A register as it lies in memory.
struct alignas(64) Square {
  uint32_t words[16][16];
};

// Both products add to c[m][n] the dot products of the words a[m][k] and b[k][n], for all k.
#ifndef TFBS_PLAIN_DOT

// The intrinsics are asm too, but GCC's do not say that they read memory.
class Amx {
 public:
  Amx() {
    struct alignas(64) Config {
      uint8_t palette, first_row, reserved[14];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    };
    static constexpr Config kConfig = {
        1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    asm volatile("ldtilecfg %0" : : "m"(kConfig));
  }
  // The operating system then need not save 8 KB on each switch of this thread.
  ~Amx() { asm volatile("tilerelease"); }

  template <int kTo>
  TFBS_INLINE void Zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTo));
  }
  template <int kTo>
  TFBS_INLINE void Load(const void* from) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
                 :
                 : "r"(from), "r"(int64_t{64}), "i"(kTo)
                 : "memory");
  }
  template <int kFrom>
  TFBS_INLINE void Store(void* to) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
                 :
                 : "r"(to), "r"(int64_t{64}), "i"(kFrom)
                 : "memory");
  }
  template <int kC, int kA, int kB>
  TFBS_INLINE void DotInt8() {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kC), "i"(kA), "i"(kB));
  }
  template <int kC, int kA, int kB>
  TFBS_INLINE void DotBFloat16() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kC), "i"(kA), "i"(kB));
  }
};

#else

class Amx {
 public:
  template <int kTo>
  void Zero() {
    for (Bits& row : registers_[kTo]) row = Bits{};
  }
  template <int kTo>
  void Load(const void* from) {
    __builtin_memcpy(registers_[kTo], from, sizeof(Square));
  }
  template <int kFrom>
  void Store(void* to) {
    __builtin_memcpy(to, registers_[kFrom], sizeof(Square));
  }
  template <int kC, int kA, int kB>
  void DotInt8() {
    ForWords(kC, kA, kB, [](Bits a, Bits b, Bits c) {
      for (int first = 0; first < 32; first += 8) c += Field(a, first, 8) * Field(b, first, 8);
      return c;
    });
  }
  template <int kC, int kA, int kB>
  void DotBFloat16() {
    ForWords(kC, kA, kB, [](Bits a, Bits b, Bits c) {
      return Bits(Vec(c) + Vec(a << 16) * Vec(b << 16) + Vec(a >> 16 << 16) * Vec(b >> 16 << 16));
    });
  }

 private:
  void ForWords(int c, int a, int b, Bits (*dot)(Bits, Bits, Bits)) {
    for (int m = 0; m < 16; ++m) {
      for (int k = 0; k < 16; ++k) {
        registers_[c][m] = dot(Bits{} + registers_[a][m][k], registers_[b][k], registers_[c][m]);
      }
    }
  }

  Bits registers_[8][16];
};

#endif

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_SIMD_AMX_H_
