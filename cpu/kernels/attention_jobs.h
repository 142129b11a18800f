// What the launchers tell the attention kernels.
#ifndef TFBS_CPU_KERNELS_ATTENTION_JOBS_H_
#define TFBS_CPU_KERNELS_ATTENTION_JOBS_H_

#include "core/visibility.h"
#include "cpu/kernels/matmul_jobs.h"

namespace tfbs::cpu {

// Scores are made in tiles of up to kSide rows by kSide keys, with the lanes along the keys. Those
// rows are a query tile, and a chunk is the keys that are packed at one time.
struct AttentionShared {
  static constexpr int kSide = 32;  // the keys in one word of Visibility::Bits
  static constexpr int kMaxChunk = 256;

  AttentionInputs in;
  MaskProgram mask;
  const KeySummary* summaries;
  int chunk;
  int key_step, value_step;  // between packed rows of the two head sizes
  bool is_gemv;              // a query tile has too few rows to pay for transposing the keys
};

// A task takes a block of heads by queries through one of `splits` shares of the keys in its reach.
// A query tile is either some queries of one head, or all the queries of some heads with one key
// head.
struct AttentionJob : AttentionShared {
  static constexpr int kMaxRows = 256;  // of a block

  Output output;
  float* logsumexp;
  int tile_heads, block_heads, block_queries;
  int splits;
  float* partials;  // if split, [batch, heads, queries, splits]: the largest score, total and sums
  Scratch<float> queries, sums, keys, values;
};

// A task owns a chunk of keys, and so their gradients and their columns of dbias. It takes in turn
// all the examples and key heads that share those columns. The tasks that differ only in their
// chunk form a chain, and add to each query tile of dquery in the order of the chain.
struct AttentionGradJob : AttentionShared {
  static constexpr int64_t kFinished = INT64_MAX;

  Input doutput, output;
  const float *logsumexp, *dlogsumexp;  // the second may be null
  Output dkey, dvalue;
  float *dquery, *dbias;  // sums that start at zero; dbias may be null
  float* deltas;          // [batch, heads, queries]: doutput . output - dlogsumexp
  int64_t task_examples, task_key_heads, chains;
  int64_t* progress;  // by task: how many of its query tiles it has left behind
  Scratch<float> key_columns, value_columns, keys, dkeys, dvalues, queries, doutputs, dqueries;
};

// Rounds float32 sums to an output's dtype, a piece to a task.
struct RoundSumsJob {
  static constexpr int64_t kPiece = 1 << 15;

  float* sums;
  Output output;
  int64_t size;
};

}  // namespace tfbs::cpu

#endif  // TFBS_CPU_KERNELS_ATTENTION_JOBS_H_
