// What the microkernels of all weight formats share: their sizes, their arguments and their
// prefetching. A microkernel multiplies a few rows of packed x by some tiles of weights, with the
// lanes along the outputs and all its sums in registers.
#ifndef TFBS_CPU_KERNELS_PANEL_MICROKERNEL_H_
#define TFBS_CPU_KERNELS_PANEL_MICROKERNEL_H_

#include "cpu/kernels/panel_jobs.h"
#include "cpu/simd/simd.h"

namespace tfbs::cpu::TFBS_ISA {

constexpr int kPanelVectors = kTileSide / kLanes;
// The rows of a microkernel that broadcasts one word of x at a time. It needs 12 vectors of sums to
// hide an FMA's latency on two ports.
constexpr int kBroadcastRows = kLanes == 4 && kRegisters == 32 ? 6 : 12 / kPanelVectors;
// Where a panel is one vector, each broadcast would feed one product, and loads would be the limit.
// So neighbours whose tiles read the same inputs are joined: two on 12 rows, or four on 6.
constexpr int kMostJoined = kPanelVectors == 1 ? 4 : 1;
constexpr int kCacheLineBytes = 64;
// The most int8 tiles in a chunk, which leaves room to stage them as int16.
constexpr int kInt8ChunkTiles = PanelJob::kChunkBytes / (2 * kTileSize);

// Some consecutive tiles of one panel.
struct PanelChunk {
  int64_t panel;
  int64_t first;  // the index of its first tile within the panel
  int count;
  bool begins, ends;  // whether it is the panel's first chunk, and its last
  const char* weights;
};

// One call of a microkernel: some rows of packed x, times one chunk of each joined panel.
struct MicrokernelArgs {
  const uint32_t* x;
  int64_t x_tile;                    // the words from one tile of x to the next
  const void* weights[kMostJoined];  // each panel's chunk
  bool staged;                       // whether that is the copy that the format's Stage made
  const int32_t* sources;            // for each tile of weights, the tile of x that it reads
  int count;                         // of tiles
  float* sums[kMostJoined];          // for each panel, [rows, kTileSide]
  bool accumulate;                   // adds to the sums instead of overwriting them
  // If this is not null, the call itself must stage the weights, from this plain matrix.
  const void* unstaged;
  int64_t unstaged_stride;
  // With each tile that it multiplies, the microkernel prefetches `ahead_lines` cache lines of the
  // next chunks, which start at `ahead`. The other two are the bytes between lines and between
  // tiles.
  uintptr_t ahead[kMostJoined];
  int64_t ahead_lines, ahead_line, ahead_tile;
  int64_t next_x;  // the bytes from this call's x to the next call's
};

// Adds vector `v` of a row of a microkernel's result to those of the earlier chunks.
template <class Sum>
TFBS_INLINE void KeepSums(const MicrokernelArgs& m, int row, int v, Sum sum) {
  const Vec value = __builtin_convertvector(sum, Vec);
  float* const to = m.sums[v / kPanelVectors] + row * kTileSide + v % kPanelVectors * kLanes;
  Store(to, m.accumulate ? value + Load(to) : value);
}

// Copies kTileSide elements, of which those past `count` are zeros.
template <class T>
TFBS_INLINE void CopyTileRow(const T* from, int64_t count, float* to) {
#pragma GCC unroll 4
  for (int i = 0; i < kTileSide; i += kLanes) {
    if (TFBS_MOSTLY(count >= kTileSide)) {
      Store(to + i, Load(from + i));
    } else {
      Store(to + i, count > i ? Load(from + i, Lanes(count - i)) : Vec{});
    }
  }
}

// Prefetches for a microkernel's next tile, whose weights take kBytes before any staging.
template <int kRows, int kPanels, int kWords, int kBytes>
TFBS_INLINE void FetchAhead(const MicrokernelArgs& m, int tile, const uint32_t* x) {
  if constexpr (kRows == 1) {
#if defined(__x86_64__)
    // Zen 3's own prefetcher brings float32 a tenth faster when it is left alone.
    if (kLanes == 8 && kBytes == 4 * kTileSize && __builtin_cpu_is("amd")) return;
#endif
    // One row is bound by memory. This distance covers its latency at a core's share of the rate.
#pragma GCC unroll 16
    for (int i = 0; i < kBytes; i += kCacheLineBytes)
      Prefetch(m.weights[0], tile * kBytes + 2048 + i);
    return;
  }
  for (int64_t i = 0, at = tile * m.ahead_tile; i < m.ahead_lines; ++i, at += m.ahead_line) {
#pragma GCC unroll 4
    for (int panel = 0; panel < kPanels; ++panel) {
      PrefetchToL2(m.ahead[panel] + at);
    }
  }
  // A sparse panel skips through x, where no prefetcher would follow.
  uintptr_t next = reinterpret_cast<uintptr_t>(x) + m.next_x;
  asm("" : "+r"(next));  // or each line's offset would take a register
#pragma GCC unroll 12
  for (int i = 0; i < 4 * kRows * kWords; i += kCacheLineBytes) {
    Prefetch(reinterpret_cast<const void*>(next), i);
  }
}

// The microkernel of formats that multiply a word of x by a vector of weights. `Operands` gives
// Sum, Element, kWords, kSourceBytes, Weights(tile, word, vector) and MultiplyAdd(x, w, sum).
// With kStages it reads m.unstaged, and writes the staged tiles as it goes.
template <class Operands, int kRows, int kPanels, bool kStages = false>
TFBS_LOOP void MultiplyWords(const MicrokernelArgs& given) {
  using Sum = typename Operands::Sum;
  // One row has too few sums to hide the latency, so the words take turns among kWays sets of sums.
  constexpr int kWays = kRows == 1 ? Max(1, 4 / kPanelVectors) : 1, kWords = Operands::kWords;
  constexpr int kVectors = kPanels * kPanelVectors;
  const MicrokernelArgs m = given;
  Sum sums[kWays][kRows][kVectors] = {};
  const float* plain = static_cast<const float*>(m.unstaged);
  for (int i = 0; i < m.count; ++i) {
    const uint32_t* x = m.x + m.sources[i] * m.x_tile;
    FetchAhead<kRows, kPanels, kWords, Operands::kSourceBytes>(m, i, x);
#pragma GCC unroll 16
    for (int word = 0; word < kWords; ++word) {
      Sum w[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const auto* tiles =
            static_cast<const typename Operands::Element*>(m.weights[v / kPanelVectors]);
        const auto* const tile = tiles + int64_t{i} * kTileSize;
        if constexpr (kStages) {
          w[v] = Load(plain + v * kLanes);
          Store(const_cast<float*>(tile) + word * kTileSide + v % kPanelVectors * kLanes, w[v]);
        } else {
          w[v] = Operands::Weights(tile, word, v % kPanelVectors);
        }
      }
      if (kStages) plain += m.unstaged_stride;
#pragma GCC unroll 12
      for (int row = 0; row < kRows; ++row) {
        const Sum in = Operands::Broadcast(x + row * kWords + word);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          Sum& sum = sums[word % kWays][row][v];
          sum = Operands::MultiplyAdd(in, w[v], sum);
        }
      }
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    Sum total = sums[0][i / kVectors][i % kVectors];
#pragma GCC unroll 4
    for (int way = 1; way < kWays; ++way) total += sums[way][i / kVectors][i % kVectors];
    KeepSums(m, i / kVectors, i % kVectors, total);
  }
}

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_PANEL_MICROKERNEL_H_
