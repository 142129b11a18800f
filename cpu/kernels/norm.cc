// The forward norms. Each stage is a sweep over a tile, which only the first reads from memory.
#include <type_traits>

#include "cpu/kernels/activation.h"
#include "cpu/kernels/build.h"
#include "cpu/kernels/dropout.h"
#include "cpu/kernels/norm_plain.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

// The code of the nearest float8 e4m3fn, in the low byte. It saturates, and NaN stays NaN.
TFBS_INLINE Bits EncodeFloat8(Vec v) {
  const Vec magnitude = Min(Splat(448), Abs(v));
  const Bits bits = Bits(magnitude);
  // Changes the exponent's bias from 127 to 7, and rounds off 20 bits, with ties to even.
  const Bits normal = (bits - ((127 - 7) << 23) + 0x7FFFF + ((bits >> 20) & 1)) >> 20;
  // Beside 2^14, float32 has the spacing of the float8 subnormals.
  const Bits finite = magnitude < 0x1p-6f ? Bits(magnitude + 0x1p14f) : normal;
  return (v == v ? finite : Bits{} + 0x7F) | (Bits(v) >> 31 << 7);
}

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
TFBS_INLINE Bits EncodeInt8(Vec v) { return Bits(v + 0x1.8p23f); }

// Magnitudes order as their bits do, and NaN is then the largest.
TFBS_INLINE Vec Larger(Vec a, Vec b) { return Vec(Max(Ints(a), Ints(b))); }

// Combines the results of a Reduce: the first kSums of them are sums, and the rest are maxima.
template <int kSums>
struct SumsThenLargest {
  Vec operator()(int k, Vec a, Vec b) const { return k < kSums ? a + b : Larger(a, b); }
};

// total = dropout(x + bias) + residual. Throughout this file, T is the element type of the data and
// U that of the total.
template <class T, class U, class Tile>
TFBS_LOOP void WriteTotal(const NormJob& job, const Tile tile) {
  const T* x = job.args.x.as<const T>();
  const U* residual = Optional<const U>(job.args.residual);
  U* total = job.args.total.as<U>();
  const float* bias = job.bias;
  const Dropper drop(job.args.spec.dropout);
  tile.Map([&](auto) {
    return [=](auto at) {
      Vec v = at.Get(x);
      if (TFBS_MOSTLY(bias)) v += at.Parameter(bias);
      v = drop(v, at.offset);
      if (TFBS_MOSTLY(residual)) v += at.Get(residual);
      at.Set(total, v);
    };
  });
}

// One sweep gives the variance as E[x^2] - mean^2 where the mean is no larger than the spread, so
// that at most one bit cancels. The other rows are swept again, centred on that first mean.
template <class T, class U, class Tile>
void FindStatistics(const NormJob& job, const Tile& tile, const U* x, const T* y,
                    RowStatistics& statistics) {
  const bool layer = job.args.spec.kind == NormKind::kLayer;
  const int vectors = tile.vectors();
  PerRow centre, moments[2];
  Moments<false>(tile, x, nullptr, moments, y);
  if (layer) {
    Ints again{};
    for (int v = 0; v < vectors; ++v) {
      const Vec mean = moments[0][v], square = moments[1][v];
      const Ints coarse = (2.0f * mean * mean > square) | (square == __builtin_inff());
      centre[v] = coarse ? mean : Vec{};
      again |= coarse;
    }
    if (Any(again)) Moments<true>(tile, x, &centre, moments);
  }
  for (int v = 0; v < vectors; ++v) {
    const Vec rest = layer ? moments[0][v] : Vec{};
    const Vec variance = Relu(Fma(rest, -rest, moments[1][v]));
    const Vec first = layer ? centre[v] : Vec{};
    statistics.mean[v] = first + rest;
    statistics.rstd[v] = 1.0f / Sqrt(variance + job.args.epsilon);
    statistics.shift[v] = (statistics.mean[v] - first - rest) * statistics.rstd[v];
  }
}

// Gives value(place), the unrounded y of a row, and fetches the next tile's inputs meanwhile.
template <class T, class U, class Row>
auto NormValue(const NormJob& job, const U* source, const RowStatistics& statistics, Row row) {
  const T* x = job.args.x.as<const T>();
  const U* residual = Optional<const U>(job.args.residual);
  return [=, normalize = statistics.Normalizer(row), gain = job.gain, beta = job.beta,
          relu = job.args.spec.relu](auto at) {
    at.Expect(x);
    if (TFBS_RARELY(residual)) {
      at.Expect(residual);
      at.Expect(source);
    }
    const Vec y = Affine(at, normalize(at.Get(source)), gain, beta);
    return TFBS_RARELY(relu) ? Relu(y) : y;
  };
}

template <class T, class U, class Tile>
TFBS_LOOP void WriteNormalised(const NormJob& job, const Tile tile, const U* source,
                               const RowStatistics& statistics) {
  T* y = job.args.y.as<T>();
  tile.Map([&](auto row) {
    return
        [y, value = NormValue<T>(job, source, statistics, row)](auto at) { at.Set(y, value(at)); };
  });
}

template <class At>
Vec Smoothed(At at, Vec y, const float* smooth) {
  return TFBS_RARELY(smooth) ? y * at.Parameter(smooth) : y;
}

// Writes the rows' scales, given their largest magnitudes, and gives the reciprocals.
void WriteScales(const NormArgs& args, const TileShape& tile, PerRow& largest, PerRow& inverse) {
  for (int v = 0; v < tile.vectors(); ++v) {
    largest[v] /= args.quantized.dtype == DType::kInt8 ? 127.0f : 448.0f;
    inverse[v] = largest[v] < __FLT_MIN__ ? Vec{} : 1.0f / largest[v];
  }
  tile.Write(largest, args.scale.as<float>());
}

template <class At>
void Quantize(At at, Vec quotient, Output quantized) {
  const bool int8 = quantized.dtype == DType::kInt8;
  const Bits codes = TFBS_MOSTLY(int8) ? EncodeInt8(quotient) : EncodeFloat8(quotient);
  Write(quantized.as<uint8_t>() + at.offset, at.count, LowBytes(codes));
}

template <class T, class U, class Tile>
TFBS_LOOP void WriteQuantized(const NormJob& job, const Tile tile, const U* source,
                              const RowStatistics& statistics) {
  const float* smooth = job.smooth_scale;
  PerRow largest[1], inverse;
  tile.Reduce(largest, SumsThenLargest<0>{}, [&](auto row) {
    return [=, value = NormValue<T>(job, source, statistics, row)](auto at, Vec* partial) {
      *partial = Larger(*partial, Abs(at.Valid(Smoothed(at, value(at), smooth))));
    };
  });
  WriteScales(job.args, tile, largest[0], inverse);

  T* y = Optional<T>(job.args.y);
  const Output quantized = job.args.quantized;
  tile.Map([&](auto row) {
    return [=, value = NormValue<T>(job, source, statistics, row), by = row(inverse)](auto at) {
      const Vec v = value(at);
      if (y) at.Set(y, v);
      Quantize(at, Smoothed(at, v, smooth) * by, quantized);
    };
  });
}

// Where y is x * gain * rstd and is not kept, its largest magnitude is found beside the mean
// square, which saves a sweep.
template <class U>
TFBS_LOOP void QuantizeRms(const NormJob& job, const RowTile tile, const U* x) {
  const float *gain = job.gain, *smooth = job.smooth_scale;
  const Output quantized = job.args.quantized;
  const auto scaled = [=](auto at) { return Smoothed(at, at.Get(x) * at.Parameter(gain), smooth); };
  PerRow found[2], inverse;
  PerRow &rstd = found[0], &largest = found[1];
  tile.Reduce(found, SumsThenLargest<1>{}, [&](auto) {
    return [=](auto at, Vec* partial) {
      at.Reserve(quantized.as<uint8_t>());
      partial[0] = Fma(at.Get(x), at.Get(x), partial[0]);
      partial[1] = Larger(partial[1], Abs(scaled(at)));
    };
  });
  for (int v = 0; v < tile.vectors(); ++v) {
    rstd[v] = 1.0f / Sqrt(rstd[v] / static_cast<float>(tile.width) + job.args.epsilon);
    largest[v] *= rstd[v];
  }
  tile.Write(rstd, job.args.rstd.as<float>());
  WriteScales(job.args, tile, largest, inverse);
  tile.Map([&](auto row) {
    return [=, by = row(inverse) * row(rstd)](auto at) {
      at.Expect(x);
      Quantize(at, scaled(at) * by, quantized);
    };
  });
}

template <class T, class U, class Tile>
void NormTile(const NormJob& job, Tile tile) {
  const NormArgs& args = job.args;
  if (args.total) WriteTotal<T, U>(job, tile);
  const U* source = args.total ? args.total.as<const U>() : args.x.as<const U>();
  if constexpr (std::is_same_v<Tile, RowTile>) {
    // The fast path may stop early, and leaves the remaining rows to the general one.
    const int done = sizeof(T) == 2 && IsPlain(job, tile) ? NormalisePlainRows<T>(job, tile) : 0;
    if (done != 0) {
      if (done == tile.rows) return;
      tile.rows -= done, tile.first_statistic += done, tile.offset += done * tile.width;
    }
    if (args.spec.kind == NormKind::kRms && !args.y && !args.beta && !args.spec.relu) {
      return QuantizeRms(job, tile, source);
    }
  }
  RowStatistics statistics;
  FindStatistics(job, tile, source, Optional<const T>(args.y), statistics);
  if (args.mean) tile.Write(statistics.mean, args.mean.as<float>());
  tile.Write(statistics.rstd, args.rstd.as<float>());
  if (args.quantized) return WriteQuantized<T>(job, tile, source, statistics);
  WriteNormalised<T>(job, tile, source, statistics);
}

}  // namespace

void Norm(const NormJob& job, int64_t task, int) {
  const DType data = job.args.x.dtype;
  WithNormTypes(data, job.args.total ? job.args.total.dtype : data, [&](auto type, auto total) {
    ForTiles(job.grid, task,
             [&](const auto& tile) { NormTile<decltype(type), decltype(total)>(job, tile); });
  });
}

}  // namespace tfbs::cpu::TFBS_ISA
