// What both passes of attention do with tiles of scores: find them, make them and multiply them.
#ifndef TFBS_CPU_KERNELS_ATTENTION_TILES_H_
#define TFBS_CPU_KERNELS_ATTENTION_TILES_H_

#include "cpu/kernels/attention_jobs.h"
#include "cpu/kernels/pack.h"
#include "cpu/kernels/tile.h"

namespace tfbs::cpu::TFBS_ISA {

constexpr int kSide = AttentionShared::kSide;
constexpr int kChunkTiles = AttentionShared::kMaxChunk / kSide;
constexpr float kInfinity = __builtin_inff();

// Some heads by some queries. Rows are numbered head by head.
struct QueryRows {
  int head, heads, query, queries;

  int count() const { return heads * queries; }
  Span span() const { return {query, query + queries - 1}; }

  // Calls visit(row, head, query).
  template <class Visit>
  TFBS_INLINE void ForEach(Visit visit) const {
    for (int h = 0, row = 0; h < heads; ++h) {
      for (int q = 0; q < queries; ++q) visit(row++, head + h, query + q);
    }
  }
};

struct ScoreTile {
  alignas(64) float at[kSide][kSide];
  uint32_t bits[kSide];  // what each row sees, if `masked`
  int key, keys;
  bool masked;
};

// Float32 rows, packed or where they lie.
struct FloatRows {
  const float* data;
  int64_t step;
};

// The scores of one example.
class Scorer {
 public:
  Scorer(const AttentionShared& job, int64_t example);

  Span Reach(Span span, bool of_keys) const { return visibility_.Reach(span, of_keys); }
  Coverage Classify(const QueryRows& rows, Span keys) const;

  // Starts the tile of these keys. False if the rows see none of them.
  bool Open(const QueryRows& rows, int key, int keys, ScoreTile& tile) const;

  // Fills an open tile, with -infinity where a key is not seen. The queries are packed and scaled.
  // The keys are rows if the job is a gemv, and otherwise columns.
  // Under a soft cap, `slopes` gets its derivative at each pair, if it is given.
  void Score(const QueryRows& rows, const float* queries, FloatRows keys, ScoreTile& tile,
             float (*slopes)[kSide] = nullptr) const;

  // Where a query lies in [batch, queries].
  int64_t Position(int query) const { return visibility_.example * job_.in.query_length + query; }
  // Where a row lies in [batch, heads, queries], and in the bias.
  int64_t RowIndex(int head, int query) const {
    return (visibility_.example * job_.in.heads + head) * job_.in.query_length + query;
  }
  int64_t BiasIndex(int head, int query) const {
    const int64_t* strides = job_.in.bias_strides;
    return visibility_.example * strides[0] + head * strides[1] + query * strides[2];
  }

  // Some positions of one head, in a tensor that is shaped as the query or as the key.
  Window OfQueries(Input array, int size, int head, int query, int queries) const {
    return Positions(array, job_.in.query_length, job_.in.heads, size, head, query, queries);
  }
  Window OfKeys(Input array, int size, int key_head, int key, int keys) const {
    return Positions(array, job_.in.key_length, job_.in.key_heads, size, key_head, key, keys);
  }

 private:
  Window Positions(Input array, int length, int64_t heads, int size, int head, int first,
                   int count) const {
    const int64_t position = visibility_.example * length + first;
    return {array, (position * heads + head) * size, heads * size, count, size};
  }

  void AddBias(const QueryRows& rows, ScoreTile& tile) const;

  const AttentionShared& job_;
  const Visibility visibility_;
};

// The first index from `index` on that is not empty, or `end`. `empty(first, count)` tells whether
// a whole run is. The runs double and halve, so a gap costs the logarithm of its length.
template <class Empty>
int SkipEmpty(int index, int end, Empty empty) {
  for (int run = 1; index < end && run > 0;) {
    run = Min(run, end - index);
    if (empty(index, run)) {
      index += run;
      run *= 2;
    } else {
      run /= 2;
    }
  }
  return index;
}

// PackRows, with zeros in the rest of each row's last vector.
FloatRows PackWholeVectors(const Window& from, float scale, float* to, int64_t step);

// Writes a packed row, times `scale`, to an output.
void WriteRow(const float* row, int size, float scale, Output to, int64_t index);

// Sets the elements of a masked tile's pairs that are not seen.
void FillUnseen(const ScoreTile& tile, int rows, float fill, float (&values)[kSide][kSide]);

// Whether the tile hides a pair, and the rows for its keys hold a NaN or an infinity, which a
// weight of zero would not remove.
bool MayLeak(const ScoreTile& tile, FloatRows keys, int size);

// to[row][key] = the sum over k < depth of rows[row][k] * columns[k][key].
void MultiplyIntoTile(FloatRows rows, int count, FloatRows columns, int depth, int keys,
                      float (&to)[kSide][kSide]);

// sums[i] (+)= the sum over the terms, and over k, of tile[i][k] * vectors[k], for i < count. Each
// term's scalars are a tile, which may be `transposed`; its vectors are rows of `size` elements.
struct WeightedRows {
  const Term* terms;
  int tiles;
  bool transposed, accumulate;
  int count, size;
  int64_t vector_step;
  float* sums;
  int64_t sums_step;
  bool skip_zeros = false;  // leaves out the rows whose weight is zero: slower, with the same bits
};
void SumWeightedRows(const WeightedRows& rows);

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_ATTENTION_TILES_H_
