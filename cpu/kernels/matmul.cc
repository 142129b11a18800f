// The product on unpacked blocks: y = activation(x W + bias).
//
// The lanes run along the rows of x, which is packed transposed. So any block size fills the
// vectors, and float32 weights are read in place. A few rows would not fill a vector, and go to
// matmul_gemv.cc instead.
#include "cpu/kernels/build.h"
#include "cpu/kernels/chunks.h"
#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/pack.h"
#include "cpu/kernels/tile.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

// One worker's product of one row block. Packed x is [tiles, inputs, tile_rows], and the sums of a
// span are [tiles, span, tile_rows]. In a gemv job they are [rows, inputs] and [rows, span].
//
// Depths count 32-bit words. With `pairs` a word holds two inputs, so `n >> job.pairs` turns a
// number of inputs into a number of words.
class BlockProduct {
 public:
  BlockProduct(const MatmulJob& job, int64_t block, int worker)
      : job_(job),
        args_(job.args),
        first_row_(block * job.block_rows),
        rows_(Min(job.block_rows, job.args.rows - first_row_)),
        words_(job.lines.inputs >> job.pairs),
        x_(job.x.of(worker)),
        sums_(job.sums.of(worker)),
        weights_(job.weights.of(worker)) {}

  void Pack() const {
    const int64_t inputs = job_.lines.inputs;
    if (job_.is_gemv) return PackRows({args_.x, 0, inputs, rows_, inputs}, 1, x_, inputs);
    if (job_.by_feature) return PackFeatures();
    for (int64_t row = 0; row < rows_; row += job_.tile_rows) {
      const Window tile{args_.x, (first_row_ + row) * inputs, inputs, TileRows(row), inputs};
      (job_.pairs ? PackColumnPairs : PackColumns)(tile, x_ + row * words_, job_.tile_rows);
    }
  }

  // Computes the outputs from `begin` to `end`. The walk stays one chunk ahead, so that the next
  // chunk's weights are prefetched while this one is multiplied.
  void Run(int64_t begin, int64_t end) const {
    ChunkWalk walk(job_, begin, end);
    Chunk chunks[2];
    bool more = walk.Next(chunks[0]);
    for (int now = 0; more; now ^= 1) {
      const Chunk &chunk = chunks[now], &next = chunks[now ^ 1];
      more = walk.Next(chunks[now ^ 1]);
      if (job_.is_gemv) {
        MultiplyGemv(job_, chunk, next, x_, sums_);
      } else {
        Multiply(chunk, next, walk.max_depth());
      }
      if (chunk.ends_span) Finish(chunk.span_begin, chunk.column + chunk.columns);
    }
  }

 private:
  int64_t TileRows(int64_t row) const { return Min(job_.tile_rows, rows_ - row); }

  // Calls visit(index in the tensor, index in the tiles, lanes) for each vector of some features.
  // Those are far apart in the tensor, where no prefetcher would find them.
  template <class Visit>
  void ForFeatures(Input tensor, int64_t begin, int64_t end, int64_t tile_step, Visit visit) const {
    const int64_t stride = args_.rows, tile_rows = job_.tile_rows, size = SizeOf(tensor.dtype);
    for (int64_t feature = begin; feature < end; ++feature) {
      for (int64_t row = 0; row < rows_; row += tile_rows) {
        const int64_t start = feature * stride + first_row_ + row;
        const int64_t place = row * tile_step + (feature - begin) * tile_rows;
        ForVectors(TileRows(row), [&](int64_t i, auto n) {
          Prefetch(tensor.data, (start + i + 8 * stride) * size);
          visit(start + i, place + i, n);
        });
      }
    }
  }

  TFBS_LOOP void PackFeatures() const {
    ForFeatures(args_.x, 0, words_, words_, [x = args_.x, to = x_](int64_t i, int64_t at, auto n) {
      Store(to + at, Load(x, i, n));
    });
  }

  TFBS_LOOP void WriteFeatures(int64_t begin, int64_t end) const {
    const Output y = args_.y;
    ForFeatures(
        {y.data, y.dtype}, begin, end, job_.span,
        [y, from = sums_](int64_t i, int64_t at, auto n) { Store(y, i, Load(from + at), n); });
  }

  void Multiply(const Chunk& chunk, const Chunk& next, int64_t max_depth) const {
    const Lines& lines = job_.lines;
    const int64_t size = SizeOf(args_.weights.values.dtype);
    const int64_t stride = args_.weights.transpose ? lines.in_block : lines.out_block;
    const int64_t staged_stride = args_.weights.transpose ? max_depth : chunk.columns;
    Term terms[Chunk::kMaxPieces];
    for (int i = 0; i < chunk.count; ++i) {
      const Chunk::Piece& piece = chunk.pieces[i];
      const void* scalars = args_.weights.values.as<const char>() + piece.weight * size;
      if (job_.staged) {
        float* const staged = weights_ + i * (max_depth >> job_.pairs) * chunk.columns;
        const Window window{args_.weights.values, piece.weight, stride,
                            args_.weights.transpose ? chunk.columns : piece.depth,
                            args_.weights.transpose ? piece.depth : chunk.columns};
        if (job_.pairs) {
          PackRowPairs(window, staged, staged_stride);
        } else {
          PackRows(window, piece.gate, staged, staged_stride);
        }
        scalars = staged;
      }
      terms[i] = {x_ + (piece.input >> job_.pairs) * job_.tile_rows,
                  static_cast<const float*>(scalars), piece.depth >> job_.pairs,
                  WeightsAhead(job_, next, i)};
    }
    const int64_t step = job_.staged ? staged_stride : stride >> job_.pairs;
    TileProduct product;
    product.terms = terms;
    product.count = chunk.count;
    product.pairs = job_.pairs;
    product.accumulate = !chunk.first;
    product.columns = chunk.columns;
    product.vector_step = product.sums_step = job_.tile_rows;
    product.scalar_step = args_.weights.transpose ? 1 : step;
    product.column_step = args_.weights.transpose ? step : 1;
    product.ahead_bytes = size << job_.pairs;
    for (int64_t row = 0; row < rows_; row += job_.tile_rows) {
      if (chunk.first && !job_.by_feature) PrefetchResults(chunk, row);
      product.lanes = TileRows(row);
      product.vector_offset = row * words_;
      product.sums = sums_ + row * job_.span + (chunk.column - chunk.span_begin) * job_.tile_rows;
      MultiplyTile(product);
    }
  }

  // Fetches the lines that one tile of this chunk will be written to, when its span ends.
  void PrefetchResults(const Chunk& chunk, int64_t row) const {
    const int64_t outputs = job_.lines.outputs, start = (first_row_ + row) * outputs + chunk.column;
    const Output results[] = {args_.y, args_.preactivation};
    for (const Output& result : results) {
      if (!result) continue;
      PrefetchWindow({{result.data, result.dtype}, start, outputs, TileRows(row), chunk.columns});
    }
  }

  void Finish(int64_t begin, int64_t end) const {
    if (job_.by_feature) return WriteFeatures(begin, end);
    Epilogue epilogue{args_.activation,   args_.bias, args_.y, args_.preactivation,
                      job_.lines.outputs, first_row_, rows_,   begin,
                      end - begin};
    if (job_.is_gemv) return FinishRows(epilogue, sums_, job_.span);
    for (int64_t row = 0; row < rows_; row += job_.tile_rows) {
      epilogue.first_row = first_row_ + row;
      epilogue.rows = TileRows(row);
      FinishColumns(epilogue, sums_ + row * job_.span, job_.tile_rows);
    }
  }

  const MatmulJob& job_;
  const MatmulArgs& args_;
  const int64_t first_row_, rows_, words_;
  float *const x_, *const sums_, *const weights_;
};

}  // namespace

void Matmul(const MatmulJob& job, int64_t task, int worker) {
  const auto [block, begin, end] = job.tasks[task];
  const BlockProduct product(job, block, worker);
  int64_t& packed_block = *job.packed_block.of(worker);
  if (packed_block != block) product.Pack();
  packed_block = block;
  product.Run(begin * job.span, Min(end * job.span, job.lines.outputs));
}

}  // namespace tfbs::cpu::TFBS_ISA
