// y = activation(x W + bias), a panel of W at a time. The lanes run along a panel's outputs, and a
// microkernel holds the sums of up to mr rows in registers.
//
// A weight format is a type that gives:
//   kMr, kWords        the most rows of a microkernel; the words of a packed row for one tile
//   kChunkTiles        the most tiles of a chunk
//   PackX              writes some rows of x as [tiles of inputs, rows, kWords]
//   Stage              may copy a chunk into a form that is quicker to multiply by, and says so
//   Multiply<rows, panels>  the microkernel, on chunks as they lie or on one as it was staged
//   MayJoin            whether its microkernel takes several panels
#ifndef TFBS_CPU_KERNELS_PANEL_PRODUCT_H_
#define TFBS_CPU_KERNELS_PANEL_PRODUCT_H_

#include "cpu/kernels/activation.h"
#include "cpu/kernels/build.h"
#include "cpu/kernels/patch_rows.h"

namespace tfbs::cpu::TFBS_ISA {

constexpr int kPanelVectors = kTileSide / kLanes;
// With one word of x broadcast at a time: 12 sums hide an FMA's latency on two ports.
constexpr int kBroadcastRows = kLanes == 4 && kRegisters == 32 ? 6 : 12 / kPanelVectors;
// Where a panel is one vector, each broadcast would feed one product, and loads would be the limit.
// So neighbours whose tiles read the same inputs are joined: two on 12 rows, or four on 6.
constexpr int kMostJoined = kPanelVectors == 1 ? 4 : 1;
constexpr int kCacheLineBytes = 64;
// As int16, these fill a chunk.
constexpr int kInt8ChunkTiles = PanelJob::kChunkBytes / (2 * kTileSize);

struct PanelChunk {
  int64_t panel;
  int64_t first;  // tile of the panel
  int count;
  bool begins, ends;  // the panel
  const char* weights;
};

// One call of a microkernel.
struct Micro {
  const uint32_t* x;
  int64_t x_tile;                    // the words from a tile of x to the next
  const void* weights[kMostJoined];  // of each panel
  bool staged;
  const int32_t* sources;
  int count;
  float* sums[kMostJoined];  // [rows, kTileSide]
  bool accumulate;
  // With each tile, it fetches some lines of a tile of the next chunks.
  uintptr_t ahead[kMostJoined];
  int64_t ahead_lines, ahead_line, ahead_tile;
  int64_t next_x;  // the bytes to the next call's x
};

// Adds vector `v` of a row of a microkernel's result to those of the earlier chunks.
template <class Sum>
TFBS_INLINE void KeepSums(const Micro& m, int row, int v, Sum sum) {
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
TFBS_INLINE void FetchAhead(const Micro& m, int tile, const uint32_t* x) {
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
      __builtin_prefetch(reinterpret_cast<const void*>(m.ahead[panel] + at), 0, 2);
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

// The microkernel of formats that multiply a word of x by a vector of weights. `Step` gives Sum,
// Element, kWords, kSourceBytes, Weights(tile, word, vector) and MultiplyAdd(x, w, sum).
template <class Step, int kRows, int kPanels>
TFBS_LOOP void MultiplyWords(const Micro& given) {
  using Sum = typename Step::Sum;
  // Few rows make few sums, so alternate words get sums of their own.
  constexpr int kWays = kRows == 1 ? Max(1, 4 / kPanelVectors) : 1, kWords = Step::kWords;
  constexpr int kVectors = kPanels * kPanelVectors;
  const Micro m = given;
  Sum sums[kWays][kRows][kVectors] = {};
  for (int i = 0; i < m.count; ++i) {
    const uint32_t* x = m.x + m.sources[i] * m.x_tile;
    FetchAhead<kRows, kPanels, kWords, Step::kSourceBytes>(m, i, x);
#pragma GCC unroll 16
    for (int word = 0; word < kWords; ++word) {
      Sum w[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const auto* tiles =
            static_cast<const typename Step::Element*>(m.weights[v / kPanelVectors]);
        w[v] = Step::Weights(tiles + int64_t{i} * kTileSize, word, v % kPanelVectors);
      }
#pragma GCC unroll 12
      for (int row = 0; row < kRows; ++row) {
        const Sum in = Step::Broadcast(x + row * kWords + word);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          Sum& sum = sums[word % kWays][row][v];
          sum = Step::MultiplyAdd(in, w[v], sum);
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

// `count` rows of a block, from its row `first` on, where x is a matrix.
TFBS_INLINE XRows RowsOf(const PanelJob& job, const RowBlock& block, int worker, int64_t first,
                         int count) {
  const Input steps = job.args.steps;
  return {job.args.x,
          block.x + first * (job.x_transposed ? 1 : job.x_stride),
          job.x_stride,
          block.inputs,
          count,
          job.x_transposed,
          steps ? steps.as<const float>() + block.first_row + first : nullptr,
          0,
          job.args.weights.scales ? job.steps.of(worker) + first : nullptr,
          job.row.of(worker)};
}

// The chunks of a run of panels, a span at a time.
class PanelWalk {
 public:
  PanelWalk(const PanelJob& job, const RowBlock& block, int64_t begin, int64_t end, int span,
            int most)
      : job_(job), block_(block), end_(end), span_(span), most_(most), begin_(begin), at_(begin) {}

  // False at the end, and the chunk is then as it was. A panel with no tile has one empty chunk.
  bool Next(PanelChunk& chunk) {
    while (begin_ < end_) {
      if (at_ == Min(begin_ + span_, end_)) {
        if (!more_) begin_ = at_;
        round_ = more_ ? round_ + 1 : 0;
        at_ = begin_;
        more_ = false;
        continue;
      }
      const int64_t panel = at_++;
      const int64_t tiles = job_.starts ? job_.starts[panel + 1] - job_.starts[panel]
                                        : CeilDiv(block_.inputs, kTileSide);
      const int64_t rounds = Max<int64_t>(CeilDiv(tiles, most_), 1);
      if (round_ >= rounds) continue;
      const int64_t first = tiles * round_ / rounds;
      const int count = tiles * (round_ + 1) / rounds - first;
      chunk = {panel, first, count, round_ == 0, round_ + 1 == rounds, Address(panel, first)};
      more_ |= !chunk.ends;
      return true;
    }
    return false;
  }

 private:
  const char* Address(int64_t panel, int64_t tile) const {
    const Weights& weights = job_.args.weights;
    const int64_t offset = job_.starts         ? (job_.starts[panel] + tile) * kTileSize
                           : weights.transpose ? (panel * job_.weights_stride + tile) * kTileSide
                                               : (tile * job_.weights_stride + panel) * kTileSide;
    return weights.values.as<const char>() +
           (block_.weights + offset) * SizeOf(weights.values.dtype);
  }

  const PanelJob& job_;
  const RowBlock& block_;
  const int64_t end_;
  const int span_, most_;
  int64_t begin_, at_, round_ = 0;
  bool more_ = false;
};

// What turns the sums of a panel into its part of the result.
class PanelEpilogue {
 public:
  void Start(const PanelJob& job, const RowBlock& block, int64_t panel, const float* steps) {
    args_ = &job.args;
    const ResultPart part = job.args.PartWith(panel * kTileSide, job.outputs);
    const int64_t column = panel * kTileSide - part.first;
    y_ = part.y;
    activation_ = part.activation;
    stride_ = part.width;
    start_ = block.first_row * stride_ + column;
    columns_ = Min<int64_t>(kTileSide, stride_ - column);
    steps_ = steps;
    residual_ = job.residual;
    is_direct_ = !args_->preactivation && y_.dtype == DType::kFloat32 && columns_ % kLanes == 0;
    for (int v = 0; v < kPanelVectors; ++v) {
      const int64_t at = block.bias + panel * kTileSide + v * kLanes;
      bias_[v] = args_->bias && Count(v) ? Load(args_->bias, at, Count(v)) : Vec{};
      scales_[v] = steps && Count(v) ? Load(args_->weights.scales, at, Count(v)) : Vec{};
    }
  }

  // Overwrites the sums.
  TFBS_LOOP void Finish(int64_t first, int rows, float* sums) const {
    if (TFBS_RARELY(!is_direct_)) return FinishAnyhow(first, rows, sums);
    const int64_t start = start_ + first * stride_, stride = stride_;
    float* const y = y_.as<float>() + start;
    const float* const residual = residual_ ? residual_.as<const float>() + start : nullptr;
    const float* const steps = steps_ ? steps_ + first : nullptr;
    // No prefetcher follows a panel down the rows.
    for (int64_t row = 0, at = rows * stride * sizeof(float); row < rows; ++row) {
      Prefetch(y + row * stride, at);
      if (residual) Prefetch(residual + row * stride, at);
    }
    WithActivation(activation_, [&](auto activate) {
      for (int v = 0; v * kLanes < columns_; ++v) {
        const Vec bias = bias_[v], scale = scales_[v];
        for (int64_t row = 0, at = v * kLanes; row < rows; ++row, at += stride) {
          Vec z = Load(sums + row * kTileSide + v * kLanes);
          if (steps) z = z * scale * steps[row];
          z += bias;
          if (residual) z += Load(residual + at);
          Store(y + at, activate(z));
        }
      }
    });
  }

 private:
  int Count(int v) const { return Max(0, Lanes(columns_ - v * kLanes)); }

  // Any dtype and width, a step at a time.
  __attribute__((noinline)) void FinishAnyhow(int64_t first, int rows, float* sums) const {
    for (int row = 0; row < rows; ++row) {
      for (int v = 0; v < kPanelVectors; ++v) {
        float* const own = sums + row * kTileSide + v * kLanes;
        Vec z = Load(own);
        if (steps_) z = z * scales_[v] * steps_[first + row];
        z += bias_[v];
        const int64_t at = start_ + (first + row) * stride_ + v * kLanes;
        Store(own, residual_ && Count(v) ? z + Load(residual_, at, Count(v)) : z);
      }
    }
    if (args_->preactivation) Write(args_->preactivation, first, rows, sums);
    WithActivation(activation_, [&](auto activate) {
      for (int i = 0; i < rows * kTileSide; i += kLanes) Store(sums + i, activate(Load(sums + i)));
    });
    Write(y_, first, rows, sums);
  }

  void Write(Output to, int64_t first, int rows, const float* values) const {
    for (int row = 0; row < rows; ++row, values += kTileSide) {
      const int64_t at = start_ + (first + row) * stride_;
      ForVectors(columns_, [&](int64_t i, auto n) { Store(to, at + i, Load(values + i), n); });
    }
  }

  const MatmulArgs* args_;
  Output y_;
  Input residual_;
  bool is_direct_;  // whole vectors of float32 go straight to y
  Activation activation_;
  int64_t stride_, start_;
  int columns_;
  const float* steps_;
  Vec bias_[kPanelVectors], scales_[kPanelVectors];
};

template <class Format>
class PanelProduct {
  static constexpr int kMr = Format::kMr;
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

  // Stays ahead of the chunks that it multiplies by, to fetch the next ones' weights meanwhile.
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
        if (panels > 1) panels == 4 ? Multiply<4>(chunks) : Multiply<2>(chunks);
      }
      if (panels == 1) Multiply<1>(chunks);
      known -= panels;
      for (int i = 0; i < known; ++i) chunks[i] = chunks[i + panels];
    }
  }

 private:
  int Rows(int64_t row) const { return Min<int64_t>(kMr, block_.rows - row); }
  uint32_t* X(int64_t row) const { return job_.x.of(worker_) + row * row_words_; }

  void PackPatches() const {
    WindowWalk walk(job_.patches.window, block_.first_row);
    for (int64_t row = 0; row < block_.rows; row += kMr) {
      XRows rows = RowsOf(job_, block_, worker_, row, Rows(row));
      if (job_.patches.gather == Patches::Gather::kTiles) {
        GatherTiles<Format::kWords>(job_, walk, rows.count, Height(row), rows.steps, X(row));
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

  // Of the microkernel for the rows from this one on, which may have a few too many.
  int Height(int64_t row) const {
    // That for one row sums in another order, and an image must not depend on its batch.
    int index = job_.is_convolution && !job_.args.weights.scales;
    while (kHeights[index] < Rows(row)) ++index;
    return kHeights[index];
  }

  const int32_t* Sources(const PanelChunk& chunk) const {
    return job_.sources + job_.starts[chunk.panel] + chunk.first;
  }

  // Each panel's sums keep their order, so joining changes no bit.
  bool AreAlike(const PanelChunk& a, const PanelChunk& b) const {
    if (!job_.starts || block_.rows == 1 || !Format::MayJoin(job_)) return false;
    bool alike =
        a.panel != b.panel && a.count == b.count && a.begins == b.begins && a.ends == b.ends;
    for (int i = 0; alike && i < a.count; ++i) alike = Sources(a)[i] == Sources(b)[i];
    return alike;
  }

  // By the first kPanels chunks, while it fetches as many after them.
  template <int kPanels>
  void Multiply(const PanelChunk* chunks) const {
    const PanelChunk& chunk = chunks[0];
    alignas(kCacheLineBytes) char staged[PanelJob::kChunkBytes];
    int32_t dense[Format::kChunkTiles];
    Micro m;
    m.staged = Format::Stage(job_, block_, chunk, staged);
    m.sources = job_.starts ? Sources(chunk) : dense;
    for (int i = 0; !job_.starts && i < chunk.count; ++i) dense[i] = chunk.first + i;
    m.count = chunk.count;
    m.accumulate = !chunk.begins;

    // The first calls each fetch a part of every tile.
    const int64_t size = SizeOf(job_.args.weights.values.dtype);
    const int64_t stride = job_.starts ? kTileSide : job_.weights_stride;
    constexpr int kPasses = kPanels == 4 ? 2 : 1;
    const int64_t calls = Max<int64_t>(CeilDiv(block_.rows, kMr) * kPasses, 2);
    const int64_t parts = job_.starts ? Min(calls, 4 * Min<int64_t>(size, kPasses)) : 4;
    m.ahead_lines = CeilDiv(4 * size, parts);
    m.ahead_line = job_.starts ? kCacheLineBytes : stride * size;
    m.ahead_tile = job_.args.weights.transpose ? kTileSide * size : kTileSide * stride * size;
    const int64_t part = job_.starts ? m.ahead_lines * kCacheLineBytes : 4 * stride * size;

    const float* steps = job_.args.weights.scales ? job_.steps.of(worker_) : nullptr;
    PanelEpilogue epilogues[kPanels];
    for (int i = 0; i < kPanels; ++i) epilogues[i].Start(job_, block_, chunks[i].panel, steps);
    alignas(kCacheLineBytes) float whole[kPanels][kMr * kTileSide];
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
              chunk.begins && chunk.ends ? whole[i] : job_.sums.of(worker_) + kept * kTileSide;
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

template <class Product>
void RunRowBlock(const PanelJob& job, int64_t task, int worker) {
  const auto [block, begin, end] = job.tasks[task];
  const Product product(job, job.blocks[block], worker);
  int64_t& held = *job.held.of(worker);
  if (held != block) product.Pack();
  held = block;
  product.Run(begin, end);
}

template <class Format>
constexpr PanelKernel KernelOf() {
  return {
      RunRowBlock<PanelProduct<Format>>, PackImage<Format>, Format::kMr, Format::kWords, 1, 144};
}

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_PANEL_PRODUCT_H_
