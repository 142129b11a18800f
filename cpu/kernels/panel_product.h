// The product on packed or grouped weights, y = activation(x W + bias), a panel of W at a time.
// core/weights.h defines tiles and panels.
//
// A worker packs a block of rows of x once. It then takes the panels in chunks (panel_walk.h), and
// runs a microkernel over each chunk for a few rows at a time (panel_microkernel.h). After a
// panel's last chunk, the epilogue writes its outputs (panel_epilogue.h).
//
// All that depends on the weights' dtype is in a weight format, a type that gives:
//   kMr          the most rows of a microkernel
//   kWords       the 32-bit words that a packed row of x takes for one tile
//   kChunkTiles  the most tiles of a chunk
//   PackX        writes some rows of x as [tiles of inputs, rows, kWords]
//   Stage        may copy a chunk into a form that is quicker to multiply by; true if it did
//   MayJoin      whether its microkernel takes several panels at once
//   Multiply<rows, panels>  the microkernel, on chunks in place or on one that was staged
// The formats are in panel_floats.cc, int8_groups.h and int8_quads.h.
#ifndef TFBS_CPU_KERNELS_PANEL_PRODUCT_H_
#define TFBS_CPU_KERNELS_PANEL_PRODUCT_H_

#include "cpu/kernels/build.h"
#include "cpu/kernels/panel_epilogue.h"
#include "cpu/kernels/panel_microkernel.h"
#include "cpu/kernels/panel_walk.h"
#include "cpu/kernels/patch_rows.h"

namespace tfbs::cpu::TFBS_ISA {

// Describes `count` rows of a row block, from its row `first` on, for a format to pack.
TFBS_INLINE XRows RowsOf(const PanelJob& job, const RowBlock& block, int worker, int64_t first,
                         int count) {
  const Input x_scales = job.args.steps;
  return {job.args.x,
          block.x + first * (job.x_transposed ? 1 : job.x_stride),
          job.x_stride,
          block.inputs,
          count,
          job.x_transposed,
          x_scales ? x_scales.as<const float>() + block.first_row + first : nullptr,
          0,
          job.args.weights.scales ? job.x_scales.of(worker) + first : nullptr,
          job.row.of(worker)};
}

// One worker's product of one row block: Pack packs its rows of x, and Run multiplies them.
template <class Format>
class PanelProduct {
  static constexpr int kMr = Format::kMr;
  // A microkernel is compiled for each of these numbers of rows.
  static constexpr int kHeights[] = {1, kMr / 3, 2 * kMr / 3, kMr};

 public:
  PanelProduct(const PanelJob& job, const RowBlock& block, int worker)
      : job_(job),
        block_(block),
        worker_(worker),
        row_words_(CeilDiv(block.inputs, kTileSide) * Format::kWords) {}

  void Pack() const {
    if (job_.patches.gather != Patches::Gather::kNothing) return PackPatches();
    for (int64_t row = 0; row < block_.rows; row += kMr) {
      Format::PackX(RowsOf(job_, block_, worker_, row, Rows(row)), Height(row), X(row));
    }
  }

  // Multiplies by the panels from `begin` to `end`. It queues twice as many chunks as one call can
  // join, so that the next chunks' weights are prefetched while the first are multiplied.
  void Run(int64_t begin, int64_t end) const {
    // With one microkernel to a chunk, x is small and the weights are best read in their order.
    const int span = block_.rows <= kMr && job_.starts ? 1 : PanelJob::kSpan;
    PanelWalk walk(job_, block_, begin, end, span, Format::kChunkTiles);
    PanelChunk chunks[2 * kMostJoined] = {};
    for (int known = 0;;) {
      while (known < 2 * kMostJoined && walk.Next(chunks[known])) ++known;
      if (known == 0) return;
      int panels = 1;
      while (panels < Min(known, kMostJoined) && AreAlike(chunks[panels - 1], chunks[panels]))
        ++panels;
      if (panels == 3) panels = 2;
      if constexpr (kMostJoined > 1) {
        if (panels > 1) {
          panels == 4 ? Multiply<4>(chunks) : Multiply<2>(chunks);
        }
      }
      if (panels == 1) Multiply<1>(chunks);
      known -= panels;
      for (int i = 0; i < known; ++i) chunks[i] = chunks[i + panels];
    }
  }

 private:
  int Rows(int64_t row) const { return Min<int64_t>(kMr, block_.rows - row); }
  uint32_t* X(int64_t row) const { return job_.x.of(worker_) + row * row_words_; }

  // Packs the rows of a convolution, which must be gathered from the image.
  void PackPatches() const {
    WindowWalk walk(job_.patches.window, block_.first_row);
    for (int64_t row = 0; row < block_.rows; row += kMr) {
      XRows rows = RowsOf(job_, block_, worker_, row, Rows(row));
      if (job_.patches.gather == Patches::Gather::kTiles) {
        GatherTiles<Format::kWords>(job_, walk, rows.count, Height(row), rows.scales, X(row));
        continue;
      }
      float* const gathered = job_.patches.rows.of(worker_);
      WithType(rows.x.dtype, [&](auto type) {
        GatherElements<decltype(type)>(job_, walk, rows.count, gathered);
      });
      rows.x = {gathered, DType::kFloat32};
      rows.start = 0;
      Format::PackX(rows, Height(row), X(row));
    }
  }

  // The height of the smallest microkernel that takes the rows from this one on.
  int Height(int64_t row) const {
    // The float microkernel for one row sums in another order. A convolution avoids it, since an
    // image's result must not depend on its batch.
    const bool avoids_one_row = job_.is_convolution && !job_.args.weights.scales;
    int index = avoids_one_row ? 1 : 0;
    while (kHeights[index] < Rows(row)) ++index;
    return kHeights[index];
  }

  const int32_t* Sources(const PanelChunk& chunk) const {
    return job_.sources + job_.starts[chunk.panel] + chunk.first;
  }

  // Whether two chunks read the same tiles of x, and so can share a microkernel. Each panel's sums
  // keep their order, so joining changes no bit.
  bool AreAlike(const PanelChunk& a, const PanelChunk& b) const {
    if (!job_.starts || block_.rows == 1 || !Format::MayJoin(job_)) return false;
    bool alike =
        a.panel != b.panel && a.count == b.count && a.begins == b.begins && a.ends == b.ends;
    for (int i = 0; alike && i < a.count; ++i) alike = Sources(a)[i] == Sources(b)[i];
    return alike;
  }

  // Multiplies all the rows by the first kPanels chunks, and prefetches the kPanels after them.
  template <int kPanels>
  void Multiply(const PanelChunk* chunks) const {
    const PanelChunk& chunk = chunks[0];
    alignas(kCacheLineBytes) char staged[PanelJob::kChunkBytes];
    int32_t dense[Format::kChunkTiles];
    MicrokernelArgs m;
    m.staged = Format::Stage(job_, block_, chunk, staged);
    m.sources = job_.starts ? Sources(chunk) : dense;
    for (int i = 0; !job_.starts && i < chunk.count; ++i) dense[i] = chunk.first + i;
    m.count = chunk.count;
    m.accumulate = !chunk.begins;

    // The prefetching is spread over the first `parts` calls of the microkernel, each of which
    // fetches one part of every tile.
    const int64_t size = SizeOf(job_.args.weights.values.dtype);
    const int64_t stride = job_.starts ? kTileSide : job_.weights_stride;
    // The sums of four panels fit the registers only for half of the rows at a time.
    constexpr int kPasses = kPanels == 4 ? 2 : 1;
    const int64_t calls = Max<int64_t>(CeilDiv(block_.rows, kMr) * kPasses, 2);
    const int64_t parts = job_.starts ? Min(calls, 4 * Min<int64_t>(size, kPasses)) : 4;
    m.ahead_lines = CeilDiv(4 * size, parts);
    m.ahead_line = job_.starts ? kCacheLineBytes : stride * size;
    m.ahead_tile = job_.args.weights.transpose ? kTileSide * size : kTileSide * stride * size;
    const int64_t part = job_.starts ? m.ahead_lines * kCacheLineBytes : 4 * stride * size;

    const float* x_scales = job_.args.weights.scales ? job_.x_scales.of(worker_) : nullptr;
    PanelEpilogue epilogues[kPanels];
    for (int i = 0; i < kPanels; ++i) epilogues[i].Start(job_, block_, chunks[i].panel, x_scales);
    // A panel of one chunk is finished at once, so its sums need no place in the workspace.
    alignas(kCacheLineBytes) float local_sums[kPanels][kMr * kTileSide];
    for (int64_t first = 0, call = 0; first < block_.rows; first += kMr) {
      const int height = Height(first);
      m.x_tile = height * Format::kWords;
      m.next_x = 4 * (first + kMr < block_.rows ? kMr : -first) * row_words_;
      const int rows = CeilDiv(height, kPasses);
      for (int64_t row = first; row < first + Rows(first); row += rows, ++call) {
        m.x = X(first) + (row - first) * Format::kWords;
        if (call == parts) m.ahead_lines = 0;
        for (int i = 0; i < kPanels; ++i) {
          const int64_t kept = chunks[i].panel % PanelJob::kSpan * RoundUp(block_.rows, kMr) + row;
          m.weights[i] = m.staged ? staged : chunks[i].weights;
          m.sums[i] =
              chunk.begins && chunk.ends ? local_sums[i] : job_.sums.of(worker_) + kept * kTileSide;
          m.ahead[i] = reinterpret_cast<uintptr_t>(chunks[kPanels + i].weights) + call * part;
        }
        (height == kMr           ? Format::template Multiply<kMr / kPasses, kPanels>
         : height == kHeights[2] ? Format::template Multiply<kHeights[2] / kPasses, kPanels>
         : height == kHeights[1] ? Format::template Multiply<kHeights[1] / kPasses, kPanels>
                                 : Format::template Multiply<1, kPanels>)(job_, m);
        for (int i = 0; chunk.ends && i < kPanels; ++i) {
          epilogues[i].Finish(row, Min<int64_t>(rows, block_.rows - row), m.sums[i]);
        }
      }
    }
  }

  const PanelJob& job_;
  const RowBlock& block_;
  const int worker_;
  const int64_t row_words_;
};

// The kernel of a task. It packs the row block unless this worker's last task already did.
template <class Product>
void RunRowBlock(const PanelJob& job, int64_t task, int worker) {
  const auto [block, begin, end] = job.tasks[task];
  const Product product(job, job.blocks[block], worker);
  int64_t& packed_block = *job.packed_block.of(worker);
  if (packed_block != block) product.Pack();
  packed_block = block;
  product.Run(begin, end);
}

template <class Format>
constexpr PanelKernel KernelOf() {
  constexpr int kXTiles = 1, kMostBlockRows = 144;
  return {RunRowBlock<PanelProduct<Format>>,
          PackImage<Format>,
          Format::kMr,
          Format::kWords,
          kXTiles,
          kMostBlockRows};
}

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_PANEL_PRODUCT_H_
