// Packed int8 and bfloat16 products on AMX.
//
// An AMX register is a square of 16 by 16 words. One instruction multiplies 16 words of depth,
// which are several tiles of a panel; that much depth is called a step here. The kernel computes
// the transposed result, [outputs, rows], so that each tile of x is whole rows of a register: the
// tiles that a sparse panel reads can then be brought together by plain copies.
//
// Packed x comes in two planes: the low and the high bytes of 16 rows for int8, and two sets of 16
// rows for bfloat16. A microkernel multiplies up to two panels by both planes. Registers 0 to 3
// hold the sums, 4 and 5 the weights, and 6 and 7 the planes.
//
// A format (AmxInt8 or AmxBFloat16) gives:
//   kRows      how many rows of x the two planes hold
//   kWords     how many words the 16 inputs of a tile take
//   PackRows   writes some rows of x as [plane, steps] squares of [row, word]
//   Weights    one word of a tile's depth, for each of its outputs
//   Dot        the multiplying instruction
//   Finish     turns two planes of sums into [kRows, 16] floats
#include "cpu/kernels/panel_product.h"
#include "cpu/kernels/quantized_row.h"
#include "cpu/simd/amx.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

// The most steps in a chunk. The staged chunks of two panels then take half of L1.
constexpr int kChunkSteps = 12;

TFBS_INLINE float* Row(Square& square, int row) {
  return reinterpret_cast<float*>(square.words[row]);
}

// to[i][j] = row(j)[i]
template <class GetRow>
TFBS_INLINE void StoreTransposed(float* to, GetRow row) {
  Vec rows[16];
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) rows[i] = row(i);
  Transpose(rows);
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) Store(to + 16 * i, rows[i]);
}

// x is quantised as on VNNI, and an element times its group's multiplier has 15 bits and a sign.
// The low and the high byte of that are the two planes, so the sums need no multiplier and stay in
// the registers.
struct AmxInt8 {
  static constexpr int kRows = 16, kWords = 4, kTileBytes = kTileSize;

  TFBS_LOOP static void PackRows(const XRows& rows, int64_t steps, Square* to) {
    const QuantizedRow quantized(rows);
    const int64_t tiles = CeilDiv(rows.inputs, kTileSide);
    for (int row = 0; row < kRows; ++row) {
      if (row < rows.count) rows.scales[row] = quantized.Read(row);
      for (int64_t tile = 0; tile < 4 * steps; ++tile) {
        Ints values = {};
        if (row < rows.count && tile < tiles) {
          const Vec rounded = quantized.RoundInWeightOrder(tile);
          const Vec whole = (rounded - kRounder) * quantized.multiplier(tile) + kRounder;
          values = Ints(Bits(whole) - Bits(Splat(kRounder)));
        }
        // The low byte is signed too, so it borrows from the high one.
        Write(&to[tile / 4].words[row][tile % 4 * 4], Full{}, LowBytes(Bits(values)));
        Write(&to[steps + tile / 4].words[row][tile % 4 * 4], Full{},
              LowBytes((Bits(values) + 128) >> 8));
      }
    }
  }

  TFBS_INLINE static Vec Weights(const char* tile, int word) {
    // Flipping each byte's top bit takes the zero point off, and gives signed bytes.
    return Vec(LoadRaw<Bits>(tile + 64 * word, Full{}) ^ (kWeightOffset * 0x01010101));
  }

  template <int kC, int kA, int kB>
  TFBS_INLINE static void Dot(Amx& amx) {
    amx.DotInt8<kC, kA, kB>();
  }

  TFBS_LOOP static void Finish(Square* planes, float* sums) {
    StoreTransposed(sums, [planes](int output) {
      const auto plane = [&](int i) {
        return __builtin_convertvector(Ints(Load(Row(planes[i], output))), Vec);
      };
      return Fma(plane(1), Splat(256), plane(0));
    });
  }
};

// The planes are the first 16 rows and the next.
struct AmxBFloat16 {
  static constexpr int kRows = 32, kWords = 8, kTileBytes = 2 * kTileSize;

  TFBS_LOOP static void PackRows(const XRows& rows, int64_t steps, Square* to) {
    const BFloat16* x = rows.x.as<const BFloat16>() + rows.start;
    for (int row = 0; row < kRows; ++row) {
      for (int64_t tile = 0; tile < 2 * steps; ++tile) {
        const int64_t left = row < rows.count ? rows.inputs - tile * kTileSide : 0;
        const Shorts values =
            left > 0 ? LoadRaw<Shorts>(x + row * rows.stride + tile * kTileSide, Lanes(left))
                     : Shorts{};
        Write(&to[row / 16 * steps + tile / 2].words[row % 16][tile % 2 * 8], Full{}, values);
      }
    }
  }

  TFBS_INLINE static Vec Weights(const char* tile, int word) {
    const auto input = [tile](int i) { return Widen(LoadRaw<Shorts>(tile + 32 * i, Full{})); };
    return Vec(input(2 * word) | input(2 * word + 1) << 16);
  }

  template <int kC, int kA, int kB>
  TFBS_INLINE static void Dot(Amx& amx) {
    amx.DotBFloat16<kC, kA, kB>();
  }

  TFBS_LOOP static void Finish(Square* planes, float* sums) {
    for (int i = 0; i < 2; ++i) {
      StoreTransposed(sums + 256 * i, [&](int output) { return Load(Row(planes[i], output)); });
    }
  }
};

template <class Format>
class AmxProduct {
 public:
  static constexpr int kStepTiles = 16 / Format::kWords;

  AmxProduct(const PanelJob& job, const RowBlock& block, int worker)
      : job_(job),
        block_(block),
        worker_(worker),
        steps_(CeilDiv(block.inputs, kTileSide * kStepTiles)) {}

  void Pack() const {
    for (int64_t row = 0; row < block_.rows; row += Format::kRows) {
      Square* const planes = X(row);
      Format::PackRows(RowsOf(job_, block_, worker_, row, Rows(row)), steps_, planes);
      for (Square* each = planes; each != planes + 2 * steps_; ++each) {
        StoreTransposed(Row(*each, 0), [each](int i) { return Load(Row(*each, i)); });
      }
    }
  }

  void Run(int64_t begin, int64_t end) const {
    Amx amx;
    for (int64_t panel = begin; panel < end;) {
      if (panel + 1 < end && HaveSameSources(panel, panel + 1)) {
        Multiply<2>(amx, panel);
        panel += 2;
      } else {
        Multiply<1>(amx, panel);
        panel += 1;
      }
    }
  }

 private:
  int Rows(int64_t row) const { return Min<int64_t>(Format::kRows, block_.rows - row); }
  int64_t Tiles(int64_t panel) const { return job_.starts[panel + 1] - job_.starts[panel]; }
  const int32_t* Sources(int64_t panel) const { return job_.sources + job_.starts[panel]; }
  Square* X(int64_t row) const {
    return reinterpret_cast<Square*>(job_.x.of(worker_)) + row / Format::kRows * 2 * steps_;
  }

  bool HaveSameSources(int64_t a, int64_t b) const {
    bool same = Tiles(a) == Tiles(b);
    for (int64_t i = 0; same && i < Tiles(a); ++i) same = Sources(a)[i] == Sources(b)[i];
    return same;
  }

  // Copies a chunk of weights as squares of [output, word], with zeros after its last tile.
  TFBS_LOOP void Stage(int64_t panel, int64_t first, int count, Square* to) const {
    const char* tiles =
        job_.args.weights.values.as<const char>() +
        (block_.weights / kTileSize + job_.starts[panel] + first) * Format::kTileBytes;
    for (int start = 0; start < count; start += kStepTiles) {
      StoreTransposed(Row(*to++, 0), [&](int word) {
        const int tile = start + word / Format::kWords;
        if (tile >= count) return Vec{};
        return Format::Weights(tiles + tile * Format::kTileBytes, word % Format::kWords);
      });
    }
  }

  // Sets steps[i] to a square that holds the tiles of x for step i. If those are neighbours in the
  // plane it points there, and otherwise to a copy. All copies are made before any is loaded, since
  // a register cannot be loaded from stores that are under way.
  TFBS_LOOP static void Gather(const Square* plane, const int32_t* sources, int count,
                               Square* copies, const void** steps) {
    constexpr int kBytes = 64 * Format::kWords;
    const char* const tiles = reinterpret_cast<const char*>(plane);
    for (int start = 0; start < count; start += kStepTiles, ++copies) {
      const int last = start + kStepTiles - 1;
      bool are_together = last < count;
      for (int i = start; are_together && i < last; ++i) {
        are_together = sources[i + 1] == sources[i] + 1;
      }
      *steps++ =
          are_together ? tiles + int64_t{sources[start]} * kBytes : static_cast<void*>(copies);
      for (int word = 0; !are_together && word < 16; ++word) {
        const int tile = start + word / Format::kWords;
        const char* from = tiles + int64_t{sources[Min(tile, count - 1)]} * kBytes;
        const Vec values = LoadRaw<Vec>(from + word % Format::kWords * 64, Full{});
        Store(Row(*copies, word), tile < count ? values : Vec{});
      }
    }
  }

  template <int kPanels>
  void Multiply(Amx& amx, int64_t panel) const {
    const float* x_scales = job_.args.weights.scales ? job_.x_scales.of(worker_) : nullptr;
    PanelEpilogue epilogues[kPanels];
    for (int i = 0; i < kPanels; ++i) epilogues[i].Start(job_, block_, panel + i, x_scales);
    Square weights[kPanels][kChunkSteps], copies[2][kChunkSteps];
    alignas(kCacheLineBytes) float results[Format::kRows * kTileSide];
    int64_t first = 0;
    do {  // A panel with no tile has one empty chunk.
      const int count = Min<int64_t>(Tiles(panel) - first, kChunkSteps * kStepTiles);
      const bool begins = first == 0, ends = first + count == Tiles(panel);
      for (int i = 0; i < kPanels; ++i) Stage(panel + i, first, count, weights[i]);
      for (int64_t row = 0; row < block_.rows; row += Format::kRows) {
        const void* x[2][kChunkSteps];
        for (int i = 0; i < 2; ++i) {
          Gather(X(row) + i * steps_, Sources(panel) + first, count, copies[i], x[i]);
        }
        // The sums of a last chunk are needed only until the next rows, so they stay in L1.
        Square* const all = reinterpret_cast<Square*>(job_.sums.of(worker_));
        Square* const sums = begins && ends ? all : all + row / Format::kRows * 4;
        Microkernel<kPanels>(amx, weights, x, CeilDiv(count, kStepTiles), begins, sums);
        for (int i = 0; ends && i < kPanels; ++i) {
          Format::Finish(sums + 2 * i, results);
          epilogues[i].Finish(row, Rows(row), results);
        }
      }
      first += count;
    } while (first < Tiles(panel));
  }

  // `sums` is [panel, plane].
  template <int kPanels>
  TFBS_INLINE static void Microkernel(Amx& amx, const Square (*weights)[kChunkSteps],
                                      const void* (*x)[kChunkSteps], int steps, bool begins,
                                      Square* sums) {
    begins ? amx.Zero<0>() : amx.Load<0>(sums);
    begins ? amx.Zero<1>() : amx.Load<1>(sums + 1);
    if constexpr (kPanels == 2) {
      begins ? amx.Zero<2>() : amx.Load<2>(sums + 2);
      begins ? amx.Zero<3>() : amx.Load<3>(sums + 3);
    }
    for (int step = 0; step < steps; ++step) {
      amx.Load<4>(&weights[0][step]);
      amx.Load<6>(x[0][step]);
      Format::template Dot<0, 4, 6>(amx);
      amx.Load<7>(x[1][step]);
      Format::template Dot<1, 4, 7>(amx);
      if constexpr (kPanels == 2) {
        amx.Load<5>(&weights[1][step]);
        Format::template Dot<2, 5, 6>(amx);
        Format::template Dot<3, 5, 7>(amx);
      }
    }
    amx.Store<0>(sums);
    amx.Store<1>(sums + 1);
    if constexpr (kPanels == 2) {
      amx.Store<2>(sums + 2);
      amx.Store<3>(sums + 3);
    }
  }

  const PanelJob& job_;
  const RowBlock& block_;
  const int worker_;
  const int64_t steps_;  // how many cover all the inputs
};

// Each row block stages all the weights, which takes as long as multiplying 32 rows by them.
template <class Format>
constexpr PanelKernel kAmxKernel = {
    RunRowBlock<AmxProduct<Format>>, nullptr, Format::kRows, Format::kRows, 2, 8,
    AmxProduct<Format>::kStepTiles,  512};

}  // namespace

extern const AmxKernels kAmxPanels = {kAmxKernel<AmxInt8>, kAmxKernel<AmxBFloat16>};

}  // namespace tfbs::cpu::TFBS_ISA
