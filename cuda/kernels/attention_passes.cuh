// The passes of attention, over an engine that moves and multiplies tiles. An engine has:
//   Engine(own side, first column, aligned); Request(other side, stage); Use(other side, stage)
//   Arrive(stage, guard):        with `guard`, a NaN on the other side spares the weights of zero
//   Multiply<i>(scores):         scores = own operand i times the other's, transposed
//   Accumulate<i>(sums, scores): sums += scores times the other side's operand i
//   Wait<pending>(results):      those two may run on until then
//   Store(head, sums)
//   kMayCap:                     whether it has the registers for a soft cap
#ifndef TFBS_CUDA_KERNELS_ATTENTION_PASSES_CUH_
#define TFBS_CUDA_KERNELS_ATTENTION_PASSES_CUH_

#include "cuda/kernels/attention_scores.cuh"
#include "cuda/kernels/reduce.cuh"

namespace tfbs::cuda {

// A block's share. Adjacent blocks are of one head, so they find its keys in L2. Under a causal
// mask the last queries and the first keys have the most work, and they go first.
template <class Engine>
struct Share {
  int column, first, head;
  int64_t example;

  TFBS_DEVICE Share(const AttentionParameters& p, int heads, bool backwards) {
    const unsigned block = blockIdx.x / p.splits, item = block / p.slices;
    const unsigned tile = item % p.tiles, sequence = item / p.tiles;
    column = block % p.slices * Engine::kColumns;
    first = (backwards ? p.tiles - 1 - tile : tile) * Engine::kRows;
    head = sequence % heads, example = sequence / heads;
  }

  template <class T = typename Engine::Element>
  TFBS_DEVICE Head<T> Of(const Output& array, int length, int heads, int size) const {
    return HeadOf<T>(array, example, length, heads, head, size).From(first);
  }
};

TFBS_DEVICE int KeyHead(const AttentionInputs& in, int head) {
  return head / (in.heads / in.key_heads);
}

struct Max {
  TFBS_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

template <class Engine>
TFBS_DEVICE void Forward(const AttentionParameters& p) {
  using T = typename Engine::Element;
  const AttentionInputs& in = p.args.inputs;
  const Share<Engine> share(p, in.heads, true);
  Engine engine(Queries<T>(p.args, share.example, share.head).From(share.first), share.column,
                p.aligned);
  const bool scales_first = Stage<T, Engine::kRows, false>::ScalesFirst(in);
  const float factor = scales_first ? kLog2E : in.scale * kLog2E;
  float sums[Engine::kColumns / 8][4] = {}, totals[2] = {}, peaks[2] = {-Infinity(), -Infinity()};
  ForEachTile<false>(p, engine, share.example, share.first, KeyHead(in, share.head), share.head, 1,
                     [&](const auto& stage) {
                       Scores scores;
                       engine.template Multiply<0>(scores);
                       engine.template Wait<0>(scores);
                       stage.template Scale<Engine::kMayCap>(scores);
                       stage.FillUnseen(-Infinity(), scores);
                       float raised[2] = {peaks[0], peaks[1]}, shifts[2];
                       ForEach(scores, [&](float score, int, int e) {
                         raised[e / 2] = fmaxf(raised[e / 2], score);
                       });
                       ReduceLanes<Max>(raised, 1, 4);
#pragma unroll
                       for (int half = 0; half < 2; ++half)
                         shifts[half] = raised[half] == -Infinity() ? 0 : raised[half];
                       if (__ballot_sync(kAllLanes, raised[0] > peaks[0] || raised[1] > peaks[1])) {
                         float decays[2];
#pragma unroll
                         for (int half = 0; half < 2; ++half) {
                           decays[half] = Exp2((peaks[half] - shifts[half]) * factor);
                           totals[half] *= decays[half], peaks[half] = raised[half];
                         }
                         ForEach(sums, [&](float& sum, int, int e) { sum *= decays[e / 2]; });
                       }
                       ForEach(scores, [&](float& score, int, int e) {
                         score = Exp2((score - shifts[e / 2]) * factor);
                         totals[e / 2] += score;
                       });
                       if (in.dropout) stage.Drop(stage.Kept(), scores);
                       engine.template Accumulate<1>(sums, scores);
                       engine.template Wait<0>(sums);
                     });

  ReduceLanes<Sum>(totals, 1, 4);
  if (p.splits > 1) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = share.first + Row(half);
      if (query >= in.query_length) continue;
      const int64_t row = (share.example * in.heads + share.head) * in.query_length + query;
      float* partial = p.partials + (row * p.splits + blockIdx.x % p.splits) * (2 + in.value_size);
      if (threadIdx.x % 4 == 0 && share.column == 0) {
        partial[0] = scales_first ? peaks[half] : peaks[half] * in.scale, partial[1] = totals[half];
      }
      ForEach(sums, [&](float sum, int j, int e) {
        const int column = share.column + Column(j) + e % 2;
        if (e / 2 == half && column < in.value_size) partial[2 + column] = sum;
      });
    }
    return;
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = share.first + Row(half);
    const bool blind = totals[half] == 0;
    if (threadIdx.x % 4 == 0 && share.column == 0 && query < in.query_length) {
      float* pair = p.logsumexp.as<float>() +
                    2 * ((share.example * in.heads + share.head) * in.query_length + query);
      pair[0] = blind ? 0 : scales_first ? peaks[half] : peaks[half] * in.scale;
      pair[1] = blind ? kBlind : logf(totals[half]);
    }
    totals[half] = blind ? 0 : 1 / totals[half];
    if (!p.mask.Knows(query + QueryOffset(in, share.example)))
      totals[half] = __uint_as_float(kNanWord);
  }
  ForEach(sums, [&](float& sum, int, int e) { sum *= totals[e / 2]; });
  engine.Store(share.Of(p.output, in.query_length, in.heads, in.value_size), sums);
}

// Leaves the probabilities, after dropout, in `scores`, and the gradient of the scaled scores in
// `grads`. statistic(field, j, e) reads a field of QueryStatistics for an element.
template <bool kBeforeCap = true, class Engine, class OwnStage, class Statistic>
TFBS_DEVICE void ScoreGrads(Engine& engine, const OwnStage& stage, const Statistic& statistic,
                            Scores& scores, Scores& grads) {
  const AttentionInputs& in = stage.visibility.in;
  engine.template Multiply<0>(scores);
  engine.template Multiply<1>(grads);
  engine.template Wait<1>(scores);
  Scores slopes;
  stage.template Scale<Engine::kMayCap>(scores, slopes);
  if (in.bias) ForEach(scores, [&](float& score, int j, int e) { score -= statistic(1, j, e); });
  const float factor = OwnStage::ScalesFirst(in) ? kLog2E : in.scale * kLog2E;
  ForEach(scores,
          [&](float& score, int j, int e) { score = Exp2(score * factor - statistic(0, j, e)); });
  const uint32_t kept = in.dropout ? stage.Kept() : 0;
  engine.template Wait<0>(grads);
  if (in.dropout) stage.Drop(kept, grads);
  ForEach(grads,
          [&](float& grad, int j, int e) { grad = scores[j][e] * (grad - statistic(2, j, e)); });
  if (Engine::kMayCap && kBeforeCap && in.soft_cap != 0) {
    ForEach(grads, [&](float& grad, int j, int e) { grad *= slopes[j][e]; });
  }
  if (in.dropout) stage.Drop(kept, scores);
  stage.FillUnseen(0, scores, grads);
}

TFBS_DEVICE float Field(const QueryStatistics& statistics, int field, int row) {
  return (field == 0 ? statistics.offset : field == 1 ? statistics.shift : statistics.delta)[row];
}

// The statistics of a thread's two queries.
struct OwnStatistics {
  float fields[3][2];

  TFBS_DEVICE explicit OwnStatistics(const QueryStatistics& statistics) {
#pragma unroll
    for (int n = 0; n < 6; ++n) fields[n / 2][n % 2] = Field(statistics, n / 2, Row(n % 2));
  }

  TFBS_DEVICE float operator()(int field, int, int e) const { return fields[field][e / 2]; }
};

template <class Engine>
TFBS_DEVICE void QueryGrad(const AttentionParameters& p) {
  static_assert(Engine::kRows == kStepRows);
  using T = typename Engine::Element;
  const AttentionInputs& in = p.args.inputs;
  const Share<Engine> share(p, in.heads, true);
  Engine engine(Queries<T>(p.args, share.example, share.head).From(share.first), share.column,
                p.aligned);
  const OwnStatistics statistics(StatisticsOf(p, share.example, share.head, share.first));
  float sums[Engine::kColumns / 8][4] = {};
  ForEachTile<false>(p, engine, share.example, share.first, KeyHead(in, share.head), share.head, 1,
                     [&](const auto& stage) {
                       Scores scores, grads;
                       ScoreGrads(engine, stage, statistics, scores, grads);
                       engine.template Accumulate<0>(sums, grads);
                       engine.template Wait<0>(sums);
                     });
  ForEach(sums, [&](float& sum, int, int) { sum *= in.scale; });
  engine.Store(share.Of(p.args.dquery, in.query_length, in.heads, in.key_size), sums);
}

template <class Engine>
TFBS_DEVICE void KeyValueGrad(const AttentionParameters& p) {
  using T = typename Engine::Element;
  const AttentionInputs& in = p.args.inputs;
  const Share<Engine> share(p, in.key_heads, false);
  const int group = in.heads / in.key_heads;
  Engine engine(Keys<T>(in, share.example, share.head).From(share.first), share.column, p.aligned);
  float dkey[Engine::kColumns / 8][4] = {}, dvalue[Engine::kColumns / 8][4] = {};
  ForEachTile<true>(p, engine, share.example, share.first, share.head, share.head * group, group,
                    [&](const auto& stage) {
                      Scores scores, grads;
                      const auto statistic = [&](int field, int j, int e) {
                        return Field(stage.statistics(), field, Column(j) + e % 2);
                      };
                      ScoreGrads(engine, stage, statistic, scores, grads);
                      engine.template Accumulate<1>(dvalue, scores);
                      engine.template Accumulate<0>(dkey, grads);
                      engine.template Wait<0>(dvalue);
                      engine.template Wait<0>(dkey);
                    });
  ForEach(dkey, [&](float& sum, int, int) { sum *= in.scale; });
  engine.Store(share.Of(p.args.dkey, in.key_length, in.key_heads, in.key_size), dkey);
  engine.Store(share.Of(p.args.dvalue, in.key_length, in.key_heads, in.value_size), dvalue);
}

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_KERNELS_ATTENTION_PASSES_CUH_
