// The product on packed or grouped weights, y = activation(x W + bias), a panel of W at a time.
// core/weights.h defines tiles and panels.
//
// A worker packs a block of rows of x once. It then takes the panels in chunks (panel_walk.h), and
// runs a microkernel over each chunk for a few rows at a time (panel_microkernel.h). After a
// panel's last chunk, the epilogue writes its outputs (panel_epilogue.h).
//
// All that depends on the weights' dtype is in a weight format. That is a type which derives from
// FormatDefaults, and adds:
//   kWords       the 32-bit words that a packed row of x takes for one tile
//   kChunkTiles  the most tiles of a chunk
//   PackX        writes some rows of x as [tiles of inputs, rows, kWords]
//   Multiply<rows, panels>  the microkernel, on chunks in place or on ones that were staged
// The formats are in float_format.h, int8_groups.h, int8_quads.h and int8_row_lanes.h.
#ifndef TFBS_CPU_KERNELS_PANEL_PRODUCT_H_
#define TFBS_CPU_KERNELS_PANEL_PRODUCT_H_

#include "cpu/kernels/build.h"
#include "cpu/kernels/panel_epilogue.h"
#include "cpu/kernels/panel_microkernel.h"
#include "cpu/kernels/panel_walk.h"
#include "cpu/kernels/patch_rows.h"

namespace tfbs::cpu::TFBS_ISA {

// What a weight format has unless it defines its own.
template <int kMostRows>
struct FormatDefaults {
  // A microkernel is compiled for each of these numbers of rows, which are called heights.
  static constexpr int kMr = kMostRows;
  static constexpr int kHeights[] = {1, kMr / 3, 2 * kMr / 3, kMr};
  // Row blocks are cut at multiples of this, and a block's padded rows never pass the next one.
  static constexpr int kRowUnit = kMr;
  // Whether a microkernel can take several panels at once. If so, the format must define
  // MayJoin(job, block).
  static constexpr bool kJoins = false;
  // From this height on, one call of the microkernel lasts long enough to prefetch a whole chunk.
  static constexpr int kLongHeight = kMr + 1;

  // How each image is packed beforehand, for a convolution that copies whole tiles.
  template <class Format>
  static constexpr Kernel<PanelJob>* kPackImage = PackImage<Format>;
  // May copy a chunk into a form that is quicker to multiply by, and gives true if it did.
  static bool Stage(const PanelJob&, const RowBlock&, const PanelChunk&, void*) { return false; }
  // Whether the first call of the microkernel makes that copy instead, for some joined panels.
  static bool StagesInFirstCall(const PanelJob&, const RowBlock&, const PanelChunk&, int) {
    return false;
  }
  // Hands the sums of a microkernel's rows to the epilogue.
  static void Finish(const PanelEpilogue& epilogue, int64_t first, int rows, float* sums) {
    epilogue.Finish(first, rows, sums);
  }
};

// Describes `count` rows of a row block, from its row `first` on, for a format to pack.
TFBS_INLINE XRows RowsOf(const PanelJob& job, const RowBlock& block, int worker, int64_t first,
                         int count) {
  const Input x_scales = job.args.x_scales;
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

// The first tile of a panel of packed float32 weights.
TFBS_INLINE const float* FloatTiles(const PanelJob& job, int64_t panel) {
  return job.args.weights.values.as<const float>() + int64_t{job.starts[panel]} * kTileSize;
}

// The same of int8 weights, as words of four.
constexpr int kInt8TileWords = kTileSize / 4;
TFBS_INLINE const uint32_t* Int8Tiles(const PanelJob& job, int64_t panel) {
  return job.args.weights.values.as<const uint32_t>() + int64_t{job.starts[panel]} * kInt8TileWords;
}

// One worker's product of one row block: Pack packs its rows of x, and Run multiplies them.
template <class Format>
class PanelProduct {
  static constexpr int kMr = Format::kMr;
  static constexpr int kJoined = Format::kJoins ? kMostJoined : 1;

 public:
  PanelProduct(const PanelJob& job, const RowBlock& block, int worker)
      : job_(job),
        block_(block),
        worker_(worker),
        row_words_(CeilDiv(block.inputs, kTileSide) * Format::kWords) {}

  void Pack() const {
    if (job_.patches.gather != Patches::Gather::kNothing) return PackPatches();
    for (int64_t row = 0; row < block_.rows; row += Rows(row)) {
      Format::PackX(RowsOf(job_, block_, worker_, row, Rows(row)), Height(row), X(row));
    }
  }

  // Multiplies by the panels from `begin` to `end`. It queues twice as many chunks as one call can
  // join, so that the next chunks' weights are prefetched while the first are multiplied.
  void Run(int64_t begin, int64_t end) const {
    // With one microkernel to a chunk, x is small and the weights are best read in their order.
    const int span = block_.rows <= kMr && job_.starts ? 1 : PanelJob::kSpan;
    PanelWalk walk(job_, block_, begin, end, span, Format::kChunkTiles);
    const int64_t tile_bytes = kTileSize * SizeOf(job_.args.weights.values.dtype);
    PanelChunk chunks[2 * kJoined] = {};
    for (int queued = 0;;) {
      while (queued < 2 * kJoined && walk.Next(chunks[queued])) ++queued;
      if (queued == 0) return;
      // After the last chunk, the weights that follow it are prefetched for the worker's next task.
      for (int i = queued; job_.starts && i < 2 * kJoined; ++i) {
        chunks[i].weights = chunks[i - 1].weights + chunks[queued - 1].count * tile_bytes;
      }
      int panels = 1;
      if constexpr (Format::kJoins) {
        panels = CountJoined(chunks, queued);
        if (panels == 4) Multiply<4>(chunks);
        if (panels == 2) Multiply<2>(chunks);
      }
      if (panels == 1) Multiply<1>(chunks);
      queued -= panels;
      for (int i = 0; i < queued; ++i) chunks[i] = chunks[i + panels];
    }
  }

 private:
  // How many rows the microkernel that starts at this row takes.
  int Rows(int64_t row) const { return Min<int64_t>(Height(row), block_.rows - row); }
  uint32_t* X(int64_t row) const { return job_.x.of(worker_) + row * row_words_; }

  // Packs the rows of a convolution, which must be gathered from the image.
  void PackPatches() const {
    WindowWalk walk(job_.patches.window, block_.first_row);
    for (int64_t row = 0; row < block_.rows; row += Rows(row)) {
      XRows rows = RowsOf(job_, block_, worker_, row, Rows(row));
      if (job_.patches.gather == Patches::Gather::kTiles) {
        GatherTiles<Format::kWords>(job_, walk, rows.count, Height(row), rows.scales, X(row));
      } else {
        float* const gathered = job_.patches.rows.of(worker_);
        WithType(rows.x.dtype, [&](auto type) {
          GatherElements<decltype(type)>(job_, walk, rows.count, gathered);
        });
        rows.x = {gathered, DType::kFloat32};
        rows.start = 0;
        Format::PackX(rows, Height(row), X(row));
      }
    }
  }

  // The height of the microkernel that starts at this row: the smallest that takes all the rows
  // that are left, or the one below it if too many of its rows would be idle.
  int Height(int64_t row) const {
    constexpr int kMostIdle = 7;
    const int64_t left = block_.rows - row;
    if (left >= kMr) return kMr;
    // The float microkernel for one row sums in another order. A convolution avoids it, since an
    // image's result must not depend on its batch.
    const bool avoids_one_row = job_.is_convolution && !job_.args.weights.scales;
    int index = avoids_one_row ? 1 : 0;
    while (Format::kHeights[index] < left) ++index;
    if (Format::kHeights[index] - left > kMostIdle) --index;
    return Format::kHeights[index];
  }

  const int32_t* Sources(const PanelChunk& chunk) const {
    return job_.sources + job_.starts[chunk.panel] + chunk.first;
  }

  // How many of the first chunks share a microkernel: 1, 2 or 4.
  int CountJoined(const PanelChunk* chunks, int queued) const {
    if (block_.rows == 1 || !Format::MayJoin(job_, block_)) return 1;
    int count = 1;
    while (count < Min(queued, kJoined) && AreAlike(chunks[count - 1], chunks[count])) ++count;
    return count == 3 ? 2 : count;
  }

  // Whether two chunks read the same tiles of x. Each panel's sums keep their order, so joining
  // them changes no bit.
  bool AreAlike(const PanelChunk& a, const PanelChunk& b) const {
    return b.panel == a.panel + 1 && b.first == a.first && (!job_.alike || job_.alike[a.panel] > 1);
  }

  // The sums of four panels fit the registers only for half of the rows at a time.
  static constexpr int Passes(int panels) { return panels == 4 ? 2 : 1; }

  // Turns the height into a constant, and calls the microkernel.
  template <int kPanels, int kIndex = 0>
  TFBS_INLINE void CallMicrokernel(int height, const MicrokernelArgs& m) const {
    constexpr int kHeight = Format::kHeights[kIndex];
    if constexpr (kHeight < kMr) {
      if (height > kHeight) return CallMicrokernel<kPanels, kIndex + 1>(height, m);
    }
    Format::template Multiply<Max(1, kHeight / Passes(kPanels)), kPanels>(job_, m);
  }

  // The next chunks' weights are prefetched during the first `calls` calls of the microkernel.
  // Each of those fetches one part of every tile, and the parts lie `bytes` apart.
  struct Prefetching {
    int64_t calls, bytes;
  };

  Prefetching PlanPrefetching(int passes, MicrokernelArgs& m) const {
    const int64_t size = SizeOf(job_.args.weights.values.dtype);
    const int64_t tile_lines = kTileSize * size / kCacheLineBytes;
    const int64_t all_calls = Max<int64_t>(CeilDiv(block_.rows, kMr) * passes, 2);
    if (!job_.starts) {
      // A tile of a plain matrix is 16 lines of memory that lie apart. The calls share them evenly.
      const int64_t stride = job_.weights_stride * size;
      m.ahead_lines = 1;
      while (m.ahead_lines * all_calls < kTileSide) m.ahead_lines *= 2;
      m.ahead_line = stride;
      m.ahead_tile = kTileSide * (job_.args.weights.transpose ? size : stride);
      return {kTileSide / m.ahead_lines, m.ahead_lines * stride};
    }
    const bool is_long = Height(0) >= Format::kLongHeight;
    const int64_t calls = is_long ? 1 : Min(all_calls, 4 * Min<int64_t>(size, passes));
    m.ahead_lines = CeilDiv(tile_lines, calls);
    m.ahead_line = kCacheLineBytes;
    m.ahead_tile = kTileSize * size;
    return {calls, m.ahead_lines * kCacheLineBytes};
  }

  // Multiplies all the rows by the first kPanels chunks, and prefetches the kPanels after them.
  template <int kPanels>
  void Multiply(const PanelChunk* chunks) const {
    const PanelChunk& chunk = chunks[0];
    MicrokernelArgs m;
    int32_t dense[Format::kChunkTiles];
    for (int i = 0; !job_.starts && i < chunk.count; ++i) dense[i] = chunk.first + i;
    m.sources = job_.starts ? Sources(chunk) : dense;
    m.count = chunk.count;
    m.accumulate = !chunk.begins;
    const Prefetching prefetching = PlanPrefetching(Passes(kPanels), m);

    const float* x_scales = job_.args.weights.scales ? job_.x_scales.of(worker_) : nullptr;
    alignas(kCacheLineBytes) char staged[kPanels][PanelJob::kChunkBytes];
    PanelEpilogue epilogues[kPanels];
    m.unstaged = Format::StagesInFirstCall(job_, block_, chunk, kPanels) ? chunk.weights : nullptr;
    m.unstaged_stride = job_.weights_stride;
    for (int i = 0; i < kPanels; ++i) {
      m.staged = m.unstaged || Format::Stage(job_, block_, chunks[i], staged[i]);
      m.weights[i] = m.staged ? staged[i] : chunks[i].weights;
      if (chunk.ends) epilogues[i].Start(job_, block_, chunks[i].panel, x_scales);
    }
    // A panel of one chunk is finished at once, so its sums need no place in the workspace.
    const bool is_whole_panel = chunk.begins && chunk.ends;
    alignas(kCacheLineBytes) float local_sums[kPanels][kMr * kTileSide];
    for (int64_t first = 0, call = 0; first < block_.rows;) {
      const int height = Height(first);
      const int64_t end = Min(first + height, block_.rows);
      m.x_tile = height * Format::kWords;
      m.next_x = 4 * (end < block_.rows ? height : -first) * row_words_;
      const int rows = CeilDiv(height, Passes(kPanels));
      for (int64_t row = first; row < end; row += rows, ++call) {
        m.x = X(first) + (row - first) * Format::kWords;
        if (call == prefetching.calls) m.ahead_lines = 0;
        for (int i = 0; i < kPanels; ++i) {
          m.sums[i] = is_whole_panel ? local_sums[i] : KeptSums(chunks[i].panel, row);
          m.ahead[i] =
              reinterpret_cast<uintptr_t>(chunks[kPanels + i].weights) + call * prefetching.bytes;
        }
        CallMicrokernel<kPanels>(height, m);
        m.unstaged = nullptr;
        for (int i = 0; chunk.ends && i < kPanels; ++i) {
          Format::Finish(epilogues[i], row, Min<int64_t>(rows, end - row), m.sums[i]);
        }
      }
      first = end;
    }
  }

  // Where a panel's sums for this row wait from one chunk to the next.
  float* KeptSums(int64_t panel, int64_t row) const {
    const int64_t rows = RoundUp(block_.rows, Format::kRowUnit);
    return job_.sums.of(worker_) + (panel % PanelJob::kSpan * rows + row) * kTileSide;
  }

  const PanelJob& job_;
  const RowBlock& block_;
  const int worker_;
  const int64_t row_words_;
};

// Runs a task on the product of its row block. It packs that block unless this worker's last task
// already did.
template <class Product>
void PackAndRun(const PanelJob& job, const Product& product, RowTasks::Task task, int worker) {
  int64_t& packed_block = *job.packed_block.of(worker);
  if (packed_block != task.block) product.Pack();
  packed_block = task.block;
  const int64_t panels = CeilDiv(job.outputs, kTileSide);
  product.Run(task.begin * job.column_panels, Min(task.end * job.column_panels, panels));
}

// The kernel of a task.
template <class Product>
void RunRowBlock(const PanelJob& job, int64_t index, int worker) {
  const RowTasks::Task task = job.tasks[index];
  PackAndRun(job, Product(job, job.blocks[task.block], worker), task, worker);
}

template <class Format>
constexpr PanelKernel KernelOf() {
  constexpr int kXTiles = 1, kMostBlockRows = 144;
  return {RunRowBlock<PanelProduct<Format>>,
          Format::template kPackImage<Format>,
          Format::kMr,
          Format::kRowUnit,
          Format::kJoins ? kMostJoined : 1,
          Format::kWords,
          kXTiles,
          kMostBlockRows};
}

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_PANEL_PRODUCT_H_
