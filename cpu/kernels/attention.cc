// The forward pass of attention, which never stores the scores.
//
// A task takes a block of queries through its keys, a chunk at a time. For each query it keeps the
// largest score so far (its peak), the total of exp(score - peak), and the sum of the values with
// those weights. When a later chunk raises the peak, the total and the sums are scaled down to
// match. This is the online softmax of FlashAttention.
//
// With few queries, several tasks each take a share of the keys, and MergeAttention combines them.
#include "cpu/kernels/activation.h"
#include "cpu/kernels/attention_tiles.h"
#include "cpu/kernels/build.h"
#include "cpu/kernels/dropout.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

struct Greater {
  TFBS_INLINE Vec operator()(Vec a, Vec b) const { return a > b ? a : b; }
};

// What is taken from a row's scores before they are exponentiated.
TFBS_INLINE Vec ShiftOf(Vec peak) { return peak == -kInfinity ? Vec{} : peak; }

// Writes one query's output and log-sum-exp. `position` is its place in [batch, queries], and
// `index` in [batch, heads, queries].
TFBS_INLINE void FinishAttentionRow(const AttentionJob& job, int64_t position, int head,
                                    int64_t index, float peak, float total, const float* sums) {
  const AttentionInputs& in = job.in;
  const bool blind = total == 0;
  job.logsumexp[2 * index] = blind ? 0 : peak;
  job.logsumexp[2 * index + 1] = blind ? kBlind : __builtin_logf(total);
  static constexpr float kNothing[kMaxHeadSize] = {};
  WriteRow(blind ? kNothing : sums, in.value_size, blind ? 0 : 1 / total, job.output,
           (position * in.heads + head) * in.value_size);
}

class QueryBlock {
 public:
  QueryBlock(const AttentionJob& job, int64_t example, const QueryRows& rows, int worker)
      : job_(job),
        in_(job.in),
        scorer_(job, example),
        dropper_(job.in.dropout),
        rows_(rows),
        queries_(job.queries.of(worker)),
        sums_(job.sums.of(worker)),
        keys_(job.keys.of(worker)),
        values_(job.values.of(worker)) {}

  void Run(int split) {
    for (int h = 0; h < rows_.heads; ++h) {
      PackWholeVectors(
          scorer_.OfQueries(in_.query, in_.key_size, rows_.head + h, rows_.query, rows_.queries),
          in_.scale, queries_ + h * rows_.queries * job_.key_step, job_.key_step);
    }
    __builtin_memset(sums_, 0, sizeof(float) * rows_.count() * job_.value_step);
    for (int row = 0; row < rows_.count(); ++row) peaks_[row] = -kInfinity, totals_[row] = 0;

    const Span reach = scorer_.Reach(rows_.span(), false);
    const int first = reach.first / kSide;
    const int64_t tiles = CeilDiv(reach.last + 1, kSide) - first;
    const int end = first + tiles * (split + 1) / job_.splits;
    const auto keys_of = [&](int tile, int count) {
      return Span{tile * kSide, Min(Min(tile + count, end) * kSide - 1, reach.last)};
    };
    const auto empty = [&](int tile, int count) {
      return scorer_.Classify(rows_, keys_of(tile, count)) == kEmpty;
    };
    // Chunks end at multiples of their size, so a query's sums do not depend on its block.
    const int chunk = job_.chunk / kSide;
    int tile = first + tiles * split / job_.splits;
    while ((tile = SkipEmpty(tile, end, empty)) < end) {
      const int count = chunk - tile % chunk;
      AttendChunk(keys_of(tile, count));
      tile += count;
    }
    Finish(split);
  }

 private:
  void AttendChunk(Span keys) {
    const int group = in_.heads / in_.key_heads;
    for (int h = 0; h < rows_.heads; h += job_.tile_heads) {
      if (h == 0 || (rows_.head + h) % group == 0) packed_ = 0;
      for (int q = 0; q < rows_.queries; q += kSide) {
        const QueryRows query_tile{rows_.head + h, job_.tile_heads, rows_.query + q,
                                   Min(kSide, rows_.queries - q)};
        AttendQueryTile(query_tile, h * rows_.queries + q, query_tile.head / group, keys);
      }
    }
  }

  // The query tile starts at row `first` of the block.
  void AttendQueryTile(const QueryRows& query_tile, int first, int key_head, Span keys) {
    Term terms[kChunkTiles];
    int count = 0;
    bool leaks = false;
    for (int slot = 0, key = keys.first; key <= keys.last; ++slot, key += kSide) {
      ScoreTile& tile = tiles_[count];
      if (!scorer_.Open(query_tile, key, Min(kSide, keys.last + 1 - key), tile)) continue;
      if (!(packed_ >> slot & 1)) PackKeys(key_head, tile, slot);
      scorer_.Score(query_tile, queries_ + first * job_.key_step, key_slots_[slot], tile);
      terms[count++] = {value_slots_[slot].data, tile.at[0], tile.keys, tile.at};
      value_step_ = value_slots_[slot].step;
      leaks |= MayLeak(tile, value_slots_[slot], in_.value_size);
    }
    if (count == 0) return;
    for (int row = 0; row < query_tile.count(); row += kLanes) {
      Exponentiate(count, row, Lanes(query_tile.count() - row), first + row);
    }
    if (in_.dropout) Drop(query_tile, count);
    SumWeightedRows({terms, count, false, true, query_tile.count(), in_.value_size, value_step_,
                     sums_ + first * job_.value_step, job_.value_step, leaks});
  }

  void PackKeys(int key_head, const ScoreTile& tile, int slot) {
    const Window keys = scorer_.OfKeys(in_.key, in_.key_size, key_head, tile.key, tile.keys);
    float* const to = keys_ + slot * kSide * job_.key_step;
    if (job_.is_gemv) {
      key_slots_[slot] = AsRows(keys, to, job_.key_step);
    } else {
      PackColumns(keys, to, kSide);
      key_slots_[slot] = {to, kSide};
    }
    value_slots_[slot] =
        AsRows(scorer_.OfKeys(in_.value, in_.value_size, key_head, tile.key, tile.keys),
               values_ + slot * kSide * job_.value_step, job_.value_step);
    packed_ |= 1u << slot;
  }

  // Rows that are read only once are not worth copying.
  FloatRows AsRows(const Window& from, float* to, int64_t step) const {
    if (job_.is_gemv && from.array.dtype == DType::kFloat32 && from.columns % kLanes == 0) {
      return {from.array.as<const float>() + from.offset, from.stride};
    }
    return PackWholeVectors(from, 1, to, step);
  }

  // Turns some rows of the tiles into weights, and rescales what those rows have summed so far.
  TFBS_LOOP void Exponentiate(int tiles, int tile_row, int rows, int block_row) {
    Vec by_row[kLanes] = {};
    for (int row = 0; row < rows; ++row) {
      Vec peak = Splat(-kInfinity);
      for (int t = 0; t < tiles; ++t) {
        const float* scores = tiles_[t].at[tile_row + row];
        Vec own = Load(scores);
#pragma GCC unroll 8
        for (int i = kLanes; i < kSide; i += kLanes) own = Greater{}(own, Load(scores + i));
        peak = Greater{}(peak, own);
      }
      by_row[row] = peak;
    }
    const Vec before = Load(peaks_ + block_row, rows);
    const Vec peaks = Greater{}(before, FoldEach(by_row, Greater{})), shifts = ShiftOf(peaks);
    const Vec decays = ExpOfNegative(before - shifts);
    const int step = job_.value_step, size = in_.value_size;
    for (int row = 0; row < rows; ++row) {
      const float shift = shifts[row], decay = decays[row];
      Vec total{};
      for (int t = 0; t < tiles; ++t) {
        float* scores = tiles_[t].at[tile_row + row];
#pragma GCC unroll 2
        for (int i = 0; i < kSide; i += kLanes) {
          const Vec weights = ExpOfNegative(Load(scores + i) - shift);
          Store(scores + i, weights);
          total += weights;
        }
      }
      by_row[row] = total;
      float* sums = sums_ + (block_row + row) * step;
      for (int i = 0; i < size; i += kLanes) Store(sums + i, Load(sums + i) * decay);
    }
    Store(peaks_ + block_row, peaks, rows);
    Store(totals_ + block_row, Fma(Load(totals_ + block_row, rows), decays, SumEach(by_row)), rows);
  }

  TFBS_LOOP void Drop(const QueryRows& query_tile, int tiles) {
    const Dropper dropper = dropper_;
    query_tile.ForEach([&](int row, int head, int query) {
      const int64_t start = scorer_.RowIndex(head, query) * in_.key_length;
      for (ScoreTile* tile = tiles_; tile != tiles_ + tiles; ++tile) {
        for (int i = 0; i < kSide; i += kLanes) {
          Store(tile->at[row] + i, dropper(Load(tile->at[row] + i), start + tile->key + i));
        }
      }
    });
  }

  void Finish(int split) const {
    rows_.ForEach([&](int row, int head, int query) {
      const int64_t index = scorer_.RowIndex(head, query);
      const float* sums = sums_ + row * job_.value_step;
      if (job_.splits == 1) {
        return FinishAttentionRow(job_, scorer_.Position(query), head, index, peaks_[row],
                                  totals_[row], sums);
      }
      float* partial = job_.partials + (index * job_.splits + split) * (2 + in_.value_size);
      partial[0] = peaks_[row], partial[1] = totals_[row];
      __builtin_memcpy(partial + 2, sums, sizeof(float) * in_.value_size);
    });
  }

  const AttentionJob& job_;
  const AttentionInputs& in_;
  const Scorer scorer_;
  const Dropper dropper_;
  const QueryRows rows_;
  float *const queries_, *const sums_, *const keys_, *const values_;
  float peaks_[AttentionJob::kMaxRows], totals_[AttentionJob::kMaxRows];
  // A tile's keys and values are packed when the first query tile needs them. `packed_` has a bit
  // for each tile of the chunk, which says whether that has happened.
  uint32_t packed_;
  FloatRows key_slots_[kChunkTiles], value_slots_[kChunkTiles];
  int64_t value_step_;
  ScoreTile tiles_[kChunkTiles];
};

}  // namespace

void Attention(const AttentionJob& job, int64_t task, int worker) {
  const AttentionInputs& in = job.in;
  const int64_t head_blocks = in.heads / job.block_heads;
  const int64_t query_blocks = CeilDiv(in.query_length, job.block_queries);
  const int64_t block = task / job.splits;
  const int head = block % head_blocks * job.block_heads;
  // Under a causal mask the last queries have the most to do, so they start first.
  const int query = (query_blocks - 1 - block / head_blocks % query_blocks) * job.block_queries;
  const QueryRows rows{head, job.block_heads, query,
                       Min(job.block_queries, in.query_length - query)};
  QueryBlock(job, block / head_blocks / query_blocks, rows, worker).Run(task % job.splits);
}

void MergeAttention(const AttentionJob& job, int64_t row, int) {
  const int size = job.in.value_size, step = 2 + size;
  // Each partial result is a peak, a total and `size` sums.
  const float* const begin = job.partials + row * job.splits * step;
  const float* const end = begin + job.splits * step;
  float peak = -kInfinity, total = 0, sums[kMaxHeadSize] = {};
  for (const float* partial = begin; partial != end; partial += step) peak = Max(peak, partial[0]);
  for (const float* partial = begin; partial != end; partial += step) {
    const Vec weight = ExpOfNegative(partial[0] - ShiftOf(Splat(peak)));
    total += weight[0] * partial[1];
    ForVectors(size, [&](int64_t i, auto n) {
      Store(sums + i, Fma(weight, Load(partial + 2 + i, n), Load(sums + i)));
    });
  }
  const int64_t queries = job.in.query_length, heads = job.in.heads;
  const int64_t position = row / queries / heads * queries + row % queries;
  FinishAttentionRow(job, position, row / queries % heads, row, peak, total, sums);
}

}  // namespace tfbs::cpu::TFBS_ISA
