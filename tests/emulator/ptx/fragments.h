// The matrices that a warp holds in its registers, and which element each lane has of them.
#ifndef TFBS_TESTS_EMULATOR_PTX_FRAGMENTS_H_
#define TFBS_TESTS_EMULATOR_PTX_FRAGMENTS_H_

#include "tests/emulator/ptx/float_formats.h"
#include "tests/emulator/ptx/warp.h"

namespace ptx {

// The formats of a tensor core's factors. A register packs kPack of them, the first in its low
// bits.
struct Half {
  using Value = float;
  static constexpr int kPack = 2;
  static float Unpack(uint32_t word, int i) { return FromHalf(word >> 16 * i); }
};

struct BFloat16 {
  using Value = float;
  static constexpr int kPack = 2;
  static float Unpack(uint32_t word, int i) { return FromBFloat16(word >> 16 * i); }
};

struct Tf32 {
  using Value = float;
  static constexpr int kPack = 1;
  static float Unpack(uint32_t word, int) { return FromTf32(word); }
};

struct Int8 {
  using Value = int32_t;
  static constexpr int kPack = 4;
  static int32_t Unpack(uint32_t word, int i) { return static_cast<int8_t>(word >> 8 * i); }
};

template <class Value, int kRows, int kColumns>
struct Matrix {
  Value at[kRows][kColumns];
};

// One register of a factor holds 8 lines of 16 bytes: rows of A, or columns of B. Four adjacent
// lanes share a line. Calls put(line, place along the depth, value) for each element.
template <class Format, class Put>
void UnpackFactor(const Row& words, const Put& put) {
  constexpr int kPack = Format::kPack;
  typename Format::Value values[kWarp * kPack];
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int i = 0; i < kPack; ++i) values[lane * kPack + i] = Format::Unpack(words[lane], i);
  }
  for (int line = 0; line < 8; ++line) {
    for (int k = 0; k < 4 * kPack; ++k) put(line, k, values[line * 4 * kPack + k]);
  }
}

// A's registers go down its rows first, and then along its depth.
template <class Format, int kRows, int kDepth>
auto ReadA(const Warp& warp, const Operand* registers) {
  constexpr int kDown = kRows / 8, kLine = 4 * Format::kPack, kAlong = kDepth / kLine;
  Matrix<typename Format::Value, kRows, kDepth> a;
  for (int down = 0; down < kDown; ++down) {
    for (int along = 0; along < kAlong; ++along) {
      UnpackFactor<Format>(
          warp.rows[registers[along * kDown + down].row],
          [&](int row, int k, auto value) { a.at[8 * down + row][kLine * along + k] = value; });
    }
  }
  return a;
}

template <class Format, int kDepth>
auto ReadB(const Warp& warp, const Operand* registers) {
  constexpr int kLine = 4 * Format::kPack, kAlong = kDepth / kLine;
  Matrix<typename Format::Value, kDepth, 8> b;
  for (int along = 0; along < kAlong; ++along) {
    UnpackFactor<Format>(warp.rows[registers[along].row], [&](int column, int k, auto value) {
      b.at[kLine * along + k][column] = value;
    });
  }
  return b;
}

// d = a b + c, for 8 columns. With a null `c` there is nothing to add. The sums are float32 and
// rounded to nearest, where a tensor core keeps other bits and truncates.
template <class Value, int kRows, int kDepth>
void MultiplyAccumulate(Warp& warp, const Operand* d, const Matrix<Value, kRows, kDepth>& a,
                        const Matrix<Value, kDepth, 8>& b, const Operand* c) {
  typedef Value Eight __attribute__((vector_size(8 * sizeof(Value))));
  for (int down = 0; down < kRows / 8; ++down) {
    Eight sums[8] = {};
    for (int k = 0; k < kDepth; ++k) {
      Eight right;
      std::memcpy(&right, b.at[k], sizeof(right));
      for (int row = 0; row < 8; ++row) sums[row] += a.at[8 * down + row][k] * right;
    }
    // Of these 8 × 8 sums, each lane has two that are adjacent in a row.
    Value product[64];
    std::memcpy(product, sums, sizeof(product));
    for (int i = 0; i < 2; ++i) {
      const int index = 2 * down + i;
      const auto own = [&](int lane) { return product[2 * lane + i]; };
      if (c) {
        warp.Write(d[index],
                   [&](int lane) { return own(lane) + warp.Read<Value>(c[index], lane); });
      } else {
        warp.Write(d[index], own);
      }
    }
  }
}

}  // namespace ptx

#endif  // TFBS_TESTS_EMULATOR_PTX_FRAGMENTS_H_
