// The emulated instructions. To add one that threads issue together, write a struct of one thread's
// operands and a function over all of them, and call simt::Together.
#ifndef TFBS_TESTS_EMULATOR_SIMT_INSTRUCTIONS_H_
#define TFBS_TESTS_EMULATOR_SIMT_INSTRUCTIONS_H_

#include "tests/emulator/simt/machine.h"

namespace simt {

template <class To, class From>
inline To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(to));
  return to;
}

// Conversions are written apart from the kernels' own, and round to nearest even.
float HalfToFloat(uint16_t bits);
uint32_t FloatToHalf(float value);
uint32_t FloatToBFloat16(float value);
uint32_t FloatToFloat8(float value);  // e4m3, saturating

void SyncWarp(uint32_t mask);
// A lane that takes no part gives poison.
uint64_t Shuffle(uint32_t mask, uint64_t bits, int source_lane);
uint32_t Ballot(uint32_t mask, bool vote);

// The target holds poison until the thread waits for the copy.
void CopyAsync(void* shared, const void* global, bool valid);
void LoadMatrices(bool transpose, uint32_t* registers, const void* row);

enum class Format { kHalf, kBFloat16, kTf32 };
void Mma(Format format, float* c, const uint32_t* a, uint32_t b0, uint32_t b1);
void MmaInt8(int* c, uint32_t a0, uint32_t a1, uint32_t b);

}  // namespace simt

#endif  // TFBS_TESTS_EMULATOR_SIMT_INSTRUCTIONS_H_
