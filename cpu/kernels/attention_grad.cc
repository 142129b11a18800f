// The gradients of attention, in one pass.
//
// A task owns a chunk of keys. For each tile of queries that sees them it makes five products: the
// scores again (whose weights follow from the saved log-sum-exp), the weights' gradients, and its
// shares of dvalue, dkey and dquery. Only dquery is shared with other tasks, and ChainLink makes
// them add to it in a fixed order.
#include <sched.h>

#include "cpu/kernels/activation.h"
#include "cpu/kernels/attention_tiles.h"
#include "cpu/kernels/build.h"
#include "cpu/kernels/dropout.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

// Keeps the tasks of a chain in order at each query tile. A task waits only for earlier ones, and
// the team starts tasks in order, so those are running or finished.
class ChainLink {
 public:
  ChainLink(const AttentionGradJob& job, int64_t task) : job_(job), task_(task) {}

  // This task will add nothing more to the query tiles before this one.
  void Reach(int64_t query_tile) const {
    __atomic_store_n(job_.progress + task_, query_tile, __ATOMIC_RELEASE);
  }

  void WaitForTurn(int64_t query_tile) const {
    for (int64_t earlier = task_ - job_.chains; earlier >= 0; earlier -= job_.chains) {
      int64_t reached;
      while ((reached = __atomic_load_n(job_.progress + earlier, __ATOMIC_ACQUIRE)) <= query_tile) {
        sched_yield();
      }
      if (reached == AttentionGradJob::kFinished) return;
    }
  }

  // Tasks finish in order, so that nobody need look past a finished one.
  void Finish() const {
    Reach(AttentionGradJob::kFinished - 1);
    WaitForTurn(AttentionGradJob::kFinished - 1);
    Reach(AttentionGradJob::kFinished);
  }

 private:
  const AttentionGradJob& job_;
  const int64_t task_;
};

// A chunk of the keys of one example and key head.
class KeyChunk {
 public:
  KeyChunk(const AttentionGradJob& job, int64_t example, int key_head, Span span, int worker)
      : job_(job),
        in_(job.in),
        scorer_(job, example),
        dropper_(job.in.dropout),
        key_head_(key_head),
        span_(span),
        key_columns_(job.key_columns.of(worker)),
        value_columns_(job.value_columns.of(worker)),
        keys_(job.keys.of(worker)),
        dkeys_(job.dkeys.of(worker)),
        dvalues_(job.dvalues.of(worker)),
        queries_(job.queries.of(worker)),
        doutputs_(job.doutputs.of(worker)),
        dqueries_(job.dqueries.of(worker)) {}

  // Query tiles go from the last to the first. The next task of the chain, whose keys are later,
  // then tends to start at query tiles that this one never visits or has just left. `passed` counts
  // the query tiles that this task has left behind, over all its heads and examples.
  void Run(const ChainLink& link, int64_t& passed) {
    const int keys = span_.last + 1 - span_.first, group = in_.heads / in_.key_heads;
    __builtin_memset(dkeys_, 0, sizeof(float) * keys * job_.key_step);
    __builtin_memset(dvalues_, 0, sizeof(float) * keys * job_.value_step);
    const Span reach = scorer_.Reach(span_, true);
    const int query_tiles = CeilDiv(in_.query_length, kSide);
    const int begin = query_tiles - CeilDiv(reach.last + 1, kSide),
              end = query_tiles - reach.first / kSide;
    for (int head = key_head_ * group; head < (key_head_ + 1) * group;
         ++head, passed += query_tiles) {
      const auto rows_of = [&](int query_tile, int count) {
        const int first = Max((query_tiles - query_tile - count) * kSide, reach.first);
        return QueryRows{head, 1, first,
                         Min((query_tiles - query_tile) * kSide, reach.last + 1) - first};
      };
      const auto empty = [&](int query_tile, int count) {
        return scorer_.Classify(rows_of(query_tile, count), span_) == kEmpty;
      };
      for (int query_tile = begin; (query_tile = SkipEmpty(query_tile, end, empty)) < end;
           ++query_tile) {
        link.Reach(passed + query_tile);
        if (!Differentiate(rows_of(query_tile, 1))) continue;
        link.WaitForTurn(passed + query_tile);
        AddQueryGrad(rows_of(query_tile, 1));
      }
    }
    link.Reach(passed);
    WriteKeyGrad(dkeys_, job_.key_step, in_.key_size, job_.dkey);
    WriteKeyGrad(dvalues_, job_.value_step, in_.value_size, job_.dvalue);
  }

 private:
  // Adds a query tile's share to dkey, dvalue and dbias, and makes its dquery. False if it sees
  // nothing.
  bool Differentiate(const QueryRows& query_tile) {
    const int key_step = job_.key_step, value_step = job_.value_step, rows = query_tile.queries;
    Term terms[kChunkTiles];
    int count = 0;
    bool leaks = false;
    for (int at = 0, key = span_.first; key <= span_.last; at += kSide, key += kSide) {
      if (!scorer_.Open(query_tile, key, Min(kSide, span_.last + 1 - key), tile_)) continue;
      if (count == 0) PackQueryTile(query_tile);
      if (!((packed_ >> (at / kSide)) & 1)) PackKeys(at);
      const FloatRows keys = job_.is_gemv ? FloatRows{keys_ + at * key_step, key_step}
                                          : FloatRows{key_columns_ + at * in_.key_size, kSide};
      scorer_.Score(query_tile, queries_, keys, tile_, slopes_);
      auto& dscores = dscores_[count];
      MultiplyIntoTile({doutputs_, value_step}, rows, {value_columns_ + at * in_.value_size, kSide},
                       in_.value_size, tile_.keys, dscores);
      BackThroughSoftmax(query_tile, dscores);
      if (tile_.masked) {  // a NaN in a value or in a row's statistics reaches unseen pairs too
        FillUnseen(tile_, rows, 0, tile_.at);
        FillUnseen(tile_, rows, 0, dscores);
      }
      leaks |= MayLeak(tile_, {keys_ + at * key_step, key_step}, in_.key_size);
      if (job_.dbias) AddBiasGrad(query_tile, dscores);
      if (in_.soft_cap != 0) BackThroughCap(rows, dscores);
      const Term to_values{doutputs_, tile_.at[0], rows, doutputs_};
      SumWeightedRows({&to_values, 1, true, true, tile_.keys, in_.value_size, value_step,
                       dvalues_ + at * value_step, value_step});
      const Term to_keys{queries_, dscores[0], rows, queries_};
      SumWeightedRows({&to_keys, 1, true, true, tile_.keys, in_.key_size, key_step,
                       dkeys_ + at * key_step, key_step});
      terms[count++] = {keys_ + at * key_step, dscores[0], tile_.keys, dscores};
    }
    if (count == 0) return false;
    SumWeightedRows(
        {terms, count, false, false, rows, in_.key_size, key_step, dqueries_, key_step, leaks});
    return true;
  }

  Window Of(const QueryRows& query_tile, Input array, int size) const {
    return scorer_.OfQueries(array, size, query_tile.head, query_tile.query, query_tile.queries);
  }

  void PackQueryTile(const QueryRows& query_tile) const {
    PackWholeVectors(Of(query_tile, in_.query, in_.key_size), in_.scale, queries_, job_.key_step);
    PackWholeVectors(Of(query_tile, job_.doutput, in_.value_size), 1, doutputs_, job_.value_step);
  }

  // The open tile's keys, which start at `at` in the chunk.
  void PackKeys(int at) {
    const Window keys = scorer_.OfKeys(in_.key, in_.key_size, key_head_, tile_.key, tile_.keys);
    PackWholeVectors(keys, 1, keys_ + at * job_.key_step, job_.key_step);
    if (!job_.is_gemv) PackColumns(keys, key_columns_ + at * in_.key_size, kSide);
    PackColumns(scorer_.OfKeys(in_.value, in_.value_size, key_head_, tile_.key, tile_.keys),
                value_columns_ + at * in_.value_size, kSide);
    packed_ |= 1u << (at / kSide);
  }

  // The tile's scores become its weights, and the weights' gradients become the scores'.
  TFBS_LOOP void BackThroughSoftmax(const QueryRows& query_tile, float (&gradients)[kSide][kSide]) {
    const Dropper dropper = dropper_;
    const int64_t first = scorer_.RowIndex(query_tile.head, query_tile.query),
                  length = in_.key_length;
    const float *const logsumexp = job_.logsumexp + 2 * first, *const deltas = job_.deltas + first;
    const int rows = query_tile.queries, keys = tile_.keys, key = tile_.key;
    for (int row = 0; row < rows; ++row) {
      const float shift = logsumexp[2 * row], log = logsumexp[2 * row + 1], delta = deltas[row];
      for (int i = 0; i < keys; i += kLanes) {
        const Vec weights = ExpOfNegative(Load(tile_.at[row] + i) - shift - log);
        const Vec kept = dropper(weights, (first + row) * length + key + i);
        const Vec gradient = Load(gradients[row] + i);
        Store(tile_.at[row] + i, kept);
        // Without dropout, subtracting first keeps the accuracy where one key has all the weight.
        Store(gradients[row] + i,
              in_.dropout ? kept * gradient - weights * delta : weights * (gradient - delta));
      }
    }
  }

  TFBS_LOOP void BackThroughCap(int rows, float (&dscores)[kSide][kSide]) {
    if (tile_.masked) FillUnseen(tile_, rows, 0, slopes_);
    for (int row = 0; row < rows; ++row) {
      for (int i = 0; i < tile_.keys; i += kLanes) {
        Store(dscores[row] + i, Load(dscores[row] + i) * Load(slopes_[row] + i));
      }
    }
  }

  TFBS_LOOP void AddBiasGrad(const QueryRows& query_tile,
                             const float (&dscores)[kSide][kSide]) const {
    const int64_t step = job_.in.bias_strides[2];
    float* const dbias =
        job_.dbias + scorer_.BiasIndex(query_tile.head, query_tile.query) + tile_.key;
    ForVectors(tile_.keys, [&](int64_t i, auto n) {
      Vec sum{};
      for (int row = 0; row < query_tile.queries; ++row) {
        sum += Load(dscores[row] + i);
        if (step == 0 && row + 1 < query_tile.queries) continue;
        Store(dbias + row * step + i, Load(dbias + row * step + i, n) + sum, n);
        sum = Vec{};
      }
    });
  }

  TFBS_LOOP void AddQueryGrad(const QueryRows& query_tile) const {
    const Window window = Of(query_tile, {}, in_.key_size);
    const Vec scale = Splat(in_.scale);
    for (int row = 0; row < window.rows; ++row) {
      const float* from = dqueries_ + row * job_.key_step;
      float* to = job_.dquery + window.offset + row * window.stride;
      ForVectors(window.columns, [=](int64_t i, auto n) {
        Store(to + i, Fma(Load(from + i), scale, Load(to + i, n)), n);
      });
    }
  }

  void WriteKeyGrad(const float* sums, int step, int size, Output to) const {
    const Window window =
        scorer_.OfKeys({}, size, key_head_, span_.first, span_.last + 1 - span_.first);
    for (int row = 0; row < window.rows; ++row) {
      WriteRow(sums + row * step, size, 1, to, window.offset + row * window.stride);
    }
  }

  const AttentionGradJob& job_;
  const AttentionInputs& in_;
  const Scorer scorer_;
  const Dropper dropper_;
  const int key_head_;
  const Span span_;
  float *const key_columns_, *const value_columns_, *const keys_, *const dkeys_, *const dvalues_;
  float *const queries_, *const doutputs_, *const dqueries_;
  uint32_t packed_ = 0;  // a bit for each tile of keys
  ScoreTile tile_;
  alignas(64) float dscores_[kChunkTiles][kSide][kSide];
  alignas(64) float slopes_[kSide][kSide];
};

}  // namespace

// Clears dquery and computes the deltas. A task is kSide positions of [batch, queries].
TFBS_LOOP void PrepareAttentionGrad(const AttentionGradJob& job, int64_t task, int) {
  const AttentionInputs& in = job.in;
  const int64_t first = task * kSide, end = Min(first + kSide, in.batch * in.query_length);
  const int64_t width = int64_t{in.heads} * in.key_size;
  __builtin_memset(job.dquery + first * width, 0, sizeof(float) * (end - first) * width);
  for (int64_t position = first; position < end; ++position) {
    const int64_t first_row =
        position / in.query_length * in.heads * in.query_length + position % in.query_length;
    for (int64_t head = 0; head < in.heads; ++head) {
      const int64_t start = (position * in.heads + head) * in.value_size;
      Vec sum{};
      ForVectors(in.value_size, [&](int64_t i, auto n) {
        sum = Fma(Load(job.doutput, start + i, n), Load(job.output, start + i, n), sum);
      });
      const int64_t row = first_row + head * in.query_length;
      job.deltas[row] = Sum(sum) - (job.dlogsumexp ? job.dlogsumexp[row] : 0);
    }
  }
}

void AttentionGrad(const AttentionGradJob& job, int64_t task, int worker) {
  const AttentionInputs& in = job.in;
  const int64_t chain = task % job.chains, head_chains = in.key_heads / job.task_key_heads;
  const int key = task / job.chains * job.chunk;
  const Span keys{key, Min(key + job.chunk, in.key_length) - 1};
  const ChainLink link(job, task);
  int64_t passed = 0;
  for (int64_t example = 0; example < job.task_examples; ++example) {
    for (int64_t head = 0; head < job.task_key_heads; ++head) {
      KeyChunk(job, chain / head_chains + example, chain % head_chains + head, keys, worker)
          .Run(link, passed);
    }
  }
  link.Finish();
}

void RoundSums(const RoundSumsJob& job, int64_t task, int) {
  const int64_t first = task * RoundSumsJob::kPiece;
  WriteRow(job.sums + first, Min(RoundSumsJob::kPiece, job.size - first), 1, job.output, first);
}

}  // namespace tfbs::cpu::TFBS_ISA
