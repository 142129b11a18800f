// The copies that pack.h declares. Those of columns transpose a square of vectors at a time.
#include "cpu/kernels/pack.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

template <class T>
TFBS_LOOP void CopyRows(const T* from, Window shape, float scale, float* to, int64_t step) {
  if (shape.stride == shape.columns && step == shape.columns) {
    shape.columns *= shape.rows;
    shape.rows = 1;
  }
  // Rows of one vector, as of a small block, would spend most of their time on the loops below.
  if (shape.columns == kLanes) {
#pragma GCC unroll 4
    for (int64_t row = 0; row < shape.rows; ++row, from += shape.stride, to += step) {
      Store(to, Load(from) * scale);
    }
    return;
  }
  for (int64_t row = 0; row < shape.rows; ++row, from += shape.stride, to += step) {
    ForVectors(shape.columns,
               [=](int64_t i, auto n) { Store(to + i, Load(from + i, n) * scale, n); });
  }
}

// Transposes up to kLanes rows by as many columns.
template <class T>
TFBS_INLINE void CopySquare(const T* in, int64_t stride, int rows, int columns, float* out,
                            int64_t step) {
  constexpr int kAheadBytes = 256;
  Vec square[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i, in += stride) {
    asm("" : "+r"(in));  // or each row's offset would be worked out ahead, and spilled
    square[i] = i >= rows ? Vec{} : columns == kLanes ? Load(in) : Load(in, columns);
    Prefetch(in, kAheadBytes);
  }
  Transpose(square);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i, out += step) {
    asm("" : "+r"(out));
    if (i < columns) Store(out, square[i]);
  }
}

template <class T>
TFBS_LOOP void CopyColumns(const T* from, Window shape, float* to, int64_t step) {
  for (int64_t first = 0; first < shape.rows; first += kLanes) {
    const int rows = Lanes(shape.rows - first);
    for (int64_t column = 0; column < shape.columns; column += kLanes) {
      const int columns = Lanes(shape.columns - column);
      const T* const in = from + first * shape.stride + column;
      float* const out = to + column * step + first;
      if (TFBS_MOSTLY(rows == kLanes && columns == kLanes)) {
        CopySquare(in, shape.stride, kLanes, kLanes, out, step);  // without any condition
      } else {
        CopySquare(in, shape.stride, rows, columns, out, step);
      }
    }
  }
}

}  // namespace

void PrefetchWindow(const Window& window) {
  const int64_t size = SizeOf(window.array.dtype), bytes = window.columns * size;
  uintptr_t start = reinterpret_cast<uintptr_t>(window.array.data) + window.offset * size;
  for (int64_t row = 0; row < window.rows; ++row, start += window.stride * size) {
    for (int64_t i = 0; i < bytes; i += 64) PrefetchToL2(start + i);
  }
}

void PackRows(const Window& from, float scale, float* to, int64_t step) {
  WithType(from.array.dtype, [&](auto type) {
    CopyRows(from.array.as<const decltype(type)>() + from.offset, from, scale, to, step);
  });
}

TFBS_LOOP void PackRowPairs(const Window& from, float* to, int64_t step) {
  const Window shape = from;
  for (int64_t row = 0; row < shape.rows; row += 2, to += step) {
    const BFloat16* in = shape.array.as<const BFloat16>() + shape.offset + row * shape.stride;
    const bool both = row + 1 < shape.rows;
    ForVectors(shape.columns, [=](int64_t i, auto n) {
      const Vec second = both ? Load(in + shape.stride + i, n) : Vec{};
      Store(to + i, Vec(Widen(LoadRaw<Shorts>(in + i, n)) | Bits(second)), n);
    });
  }
}

void PackColumns(const Window& from, float* to, int64_t step) {
  WithType(from.array.dtype, [&](auto type) {
    CopyColumns(from.array.as<const decltype(type)>() + from.offset, from, to, step);
  });
}

void PackColumnPairs(const Window& from, float* to, int64_t step) {
  const Input words{from.array.as<const BFloat16>() + from.offset, DType::kFloat32};
  PackColumns({words, 0, from.stride / 2, from.rows, from.columns / 2}, to, step);
}

}  // namespace tfbs::cpu::TFBS_ISA
