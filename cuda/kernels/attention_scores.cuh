// What the attention passes share: the walk over tiles, and the steps from a product to scores.
#ifndef TFBS_CUDA_KERNELS_ATTENTION_SCORES_CUH_
#define TFBS_CUDA_KERNELS_ATTENTION_SCORES_CUH_

#include "cuda/kernels/activation.cuh"
#include "cuda/kernels/attention.h"
#include "cuda/kernels/vector.cuh"

namespace tfbs::cuda {

TFBS_DEVICE float Infinity() { return __uint_as_float(0x7F800000); }

inline constexpr uint32_t kNanWord = 0x7FFF7FFF;  // one NaN of float32, and two of either 16 bits

// The rows of one head from some position on.
template <class T>
struct Head {
  T* data;
  int stride, rows, size;

  TFBS_DEVICE Head From(int row) const {
    return {data + int64_t{row} * stride, stride, rows - row, size};
  }
};

template <class T, class Void>
TFBS_DEVICE Head<T> HeadOf(const Array<Void>& array, int64_t example, int length, int heads,
                           int head, int size) {
  return {array.template as<T>() + (example * length * heads + head) * size, heads * size, length,
          size};
}

// The operands of a product of scores (query or key), and of their gradient (doutput or value).
template <class T>
struct Side {
  Head<const T> heads[2];

  TFBS_DEVICE Side From(int row) const { return {{heads[0].From(row), heads[1].From(row)}}; }
};

template <class T>
TFBS_DEVICE Side<T> Queries(const AttentionGradArgs& a, int64_t example, int head) {
  const AttentionInputs& in = a.inputs;
  return {{HeadOf<const T>(in.query, example, in.query_length, in.heads, head, in.key_size),
           HeadOf<const T>(a.doutput, example, in.query_length, in.heads, head, in.value_size)}};
}

template <class T>
TFBS_DEVICE Side<T> Keys(const AttentionInputs& in, int64_t example, int key_head) {
  return {
      {HeadOf<const T>(in.key, example, in.key_length, in.key_heads, key_head, in.key_size),
       HeadOf<const T>(in.value, example, in.key_length, in.key_heads, key_head, in.value_size)}};
}

TFBS_DEVICE const QueryStatistics& StatisticsOf(const AttentionParameters& p, int64_t example,
                                                int head, int query) {
  const AttentionInputs& in = p.args.inputs;
  return p
      .statistics[(example * in.heads + head) * ((in.query_length + kStepRows - 1) / kStepRows) +
                  query / kStepRows];
}

// A tile of scores: its query head, and its first query and key.
struct Step {
  int head, query, key;
  Coverage coverage;
};

// Finds the tiles that are not empty. Each warp classifies 32 at a time for itself, one a lane, so
// the walk needs no table and no barrier. kOwnsKeys says which side stays, with kRows rows.
template <int kRows, bool kOwnsKeys>
class Walk {
 public:
  TFBS_DEVICE Walk(const Visibility& visibility, int own, int first_head, int heads, int split,
                   int splits)
      : visibility_(visibility), own_(own), head_(first_head), last_head_(first_head + heads - 1) {
    const Span reach = visibility.Reach(OwnSpan(), kOwnsKeys);
    first_ = reach.first / kStepRows * kStepRows, last_ = reach.last;
    if (splits > 1) {
      const int share =
          ((last_ + kStepRows - first_) / kStepRows + splits - 1) / splits * kStepRows;
      first_ += split * share, last_ = min(last_, first_ + share - 1);
    }
    batch_ = first_ - 32 * kStepRows;
  }

  // An empty step is the end.
  TFBS_DEVICE Step Next() {
    while (pending_ == 0) {
      batch_ += 32 * kStepRows;
      if (batch_ > last_) {
        if (head_ == last_head_) return {0, 0, 0, kEmpty};
        ++head_, batch_ = first_;
      }
      const int first = batch_ + threadIdx.x % 32 * kStepRows;
      const Span other{first, min(first + kStepRows, Length(!kOwnsKeys)) - 1};
      const Span queries = kOwnsKeys ? other : OwnSpan(), keys = kOwnsKeys ? OwnSpan() : other;
      const Coverage coverage =
          first <= last_ ? visibility_.Classify(head_, queries, keys) : kEmpty;
      // Keys past the end must be masked; queries past it get probabilities of zero by themselves.
      const bool whole = keys.last - keys.first + 1 == (kOwnsKeys ? kRows : kStepRows);
      pending_ = __ballot_sync(kAllLanes, coverage != kEmpty);
      full_ = __ballot_sync(kAllLanes, coverage == kFull && whole);
    }
    const int lane = __ffs(pending_) - 1, other = batch_ + lane * kStepRows;
    pending_ &= pending_ - 1;
    return {head_, kOwnsKeys ? other : own_, kOwnsKeys ? own_ : other,
            full_ >> lane & 1 ? kFull : kPartial};
  }

 private:
  TFBS_DEVICE int Length(bool keys) const {
    return keys ? visibility_.in.key_length : visibility_.in.query_length;
  }
  TFBS_DEVICE Span OwnSpan() const { return {own_, min(own_ + kRows, Length(kOwnsKeys)) - 1}; }

  const Visibility& visibility_;
  int own_, head_, last_head_, first_, last_, batch_;
  uint32_t pending_ = 0, full_ = 0;
};

// A thread's part of a tile of scores. Element [j][e] is in the block's own row Row(e / 2), and in
// the step's column Column(j) + e % 2.
using Scores = float[kStepRows / 8][4];

TFBS_DEVICE int Row(int half) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half; }
TFBS_DEVICE int Column(int j) { return 8 * j + threadIdx.x % 4 * 2; }

template <int kJ, class Visit>
TFBS_DEVICE void ForEach(float (&values)[kJ][4], const Visit& visit) {
#pragma unroll
  for (int n = 0; n < 4 * kJ; ++n) visit(values[n / 4][n % 4], n / 4, n % 4);
}

// One step, with its part of shared memory.
template <class T, int kRows, bool kOwnsKeys>
struct Stage {
  static constexpr int kWordsPerQuery = (kOwnsKeys ? kRows : kStepRows) / 32;

  const Visibility& visibility;
  Step step;
  char* memory;

  TFBS_DEVICE QueryStatistics& statistics() const {
    return *reinterpret_cast<QueryStatistics*>(words() + 2 * kRows);
  }
  TFBS_DEVICE uint32_t* words() const { return reinterpret_cast<uint32_t*>(memory); }
  TFBS_DEVICE int Query(int j, int e) const {
    return step.query + (kOwnsKeys ? Column(j) + e % 2 : Row(e / 2));
  }
  TFBS_DEVICE int Key(int j, int e) const {
    return step.key + (kOwnsKeys ? Row(e / 2) : Column(j) + e % 2);
  }

  // Done a step ahead, when no scores are in registers; a wait for copies and a barrier must
  // follow.
  TFBS_DEVICE void Prepare(const AttentionParameters& p) const {
    if (kOwnsKeys && threadIdx.x < sizeof(QueryStatistics) / 16) {
      const auto* source = &StatisticsOf(p, visibility.example, step.head, step.query);
      CopyAsync(reinterpret_cast<char*>(&statistics()) + 16 * threadIdx.x,
                reinterpret_cast<const char*>(source) + 16 * threadIdx.x, true);
    }
    if (step.coverage == kFull) return;
    words()[threadIdx.x] = visibility.Bits(step.head, step.query + threadIdx.x / kWordsPerQuery,
                                           step.key + threadIdx.x % kWordsPerQuery * 32);
  }

  // A bias, a cap, or a scale that would turn the order of the scores round, has to be applied at
  // once. Otherwise the scale is left for the exponential, where it costs nothing.
  TFBS_DEVICE static bool ScalesFirst(const AttentionInputs& in) {
    return in.bias || in.soft_cap != 0 || !(in.scale > 1e-30f);
  }

  // If ScalesFirst, applies the scale, the cap and the bias. `slopes` gets the cap's derivative.
  template <bool kMayCap, class... Slopes>
  TFBS_DEVICE void Scale(Scores& scores, Slopes&... slopes) const {
    const AttentionInputs& in = visibility.in;
    if (ScalesFirst(in)) ForEach(scores, [&](float& score, int, int) { score *= in.scale; });
    if (kMayCap && in.soft_cap != 0) {
      const float inverse = 1 / in.soft_cap;
      ForEach(scores, [&](float& score, [[maybe_unused]] int j, [[maybe_unused]] int e) {
        const float share = tanhf(score * inverse);
        score = share * in.soft_cap, ((slopes[j][e] = 1 - share * share), ...);
      });
    }
    if (in.bias) {
      constexpr bool kIsForward = sizeof...(Slopes) == 0;
      const bool is_float = sizeof(T) == 4 || in.bias.dtype == DType::kFloat32;
      is_float ? AddBias<float, kIsForward>(scores) : AddBias<T, kIsForward>(scores);
    }
  }

  // Sets the elements of the pairs that are not seen.
  template <class... Tiles>
  TFBS_DEVICE void FillUnseen(float fill, Scores& first, Tiles&... others) const {
    if (step.coverage == kFull) return;
    ForEach(first, [&](float& value, int j, int e) {
      const int query = Query(j, e) - step.query, key = Key(j, e) - step.key;
      const uint32_t word = words()[query * kWordsPerQuery + (kOwnsKeys ? Row(0) / 32 : j / 4)];
      if ((word >> (kOwnsKeys ? key % 32 : Column(j % 4) + e % 2) & 1) == 0) {
        value = fill, ((others[j][e] = fill), ...);
      }
    });
  }

  // Bit 4 j + e says whether dropout keeps that element.
  TFBS_DEVICE uint32_t Kept() const {
    const AttentionInputs& in = visibility.in;
    const uint64_t key = DropoutKey(in.dropout);
    const int64_t base = (visibility.example * in.heads + step.head) * in.query_length;
    uint32_t kept = 0;
#pragma unroll 4
    for (int n = 0; n < 32; ++n) {
      const uint64_t index = (base + Query(n / 4, n % 4)) * in.key_length + Key(n / 4, n % 4);
      kept |= uint32_t{DropoutBits<uint32_t>(key, index, index >> 32) >= in.dropout.threshold} << n;
    }
    return kept;
  }

  TFBS_DEVICE void Drop(uint32_t kept, Scores& values) const {
    ForEach(values, [&](float& value, int j, int e) {
      value = kept >> (4 * j + e) & 1 ? value * visibility.in.dropout.scale : 0;
    });
  }

 private:
  // Pairs past the ends get no weight anyway, so with kClamps they read the nearest that exists,
  // and no load needs a branch. The backward passes lack the registers for that.
  template <class Bias, bool kClamps>
  TFBS_DEVICE void AddBias(Scores& scores) const {
    const AttentionInputs& in = visibility.in;
    const int64_t* strides = in.bias_strides;
    const int query = kClamps ? min(Query(0, 0), in.query_length - 1) : Query(0, 0);
    const int key = kClamps ? min(Key(0, 0), in.key_length - 1) : Key(0, 0);
    const Bias* first = in.bias.as<const Bias>() + visibility.example * strides[0] +
                        step.head * strides[1] + query * strides[2] + key * strides[3];
    // A query's stride is at most the key length, so these products fit.
    const uint32_t query_stride = strides[2], key_stride = strides[3];
    ForEach(scores, [&](float& score, int j, int e) {
      const uint32_t row = 8 * (e / 2), column = 8 * j + e % 2;
      int down = kOwnsKeys ? column : row, across = kOwnsKeys ? row : column;
      if (kClamps) {
        down = min(down, in.query_length - 1 - query),
        across = min(across, in.key_length - 1 - key);
      } else if (down >= in.query_length - query || across >= in.key_length - key) {
        return;
      }
      score +=
          Vector<Bias, 1>::Load(first + uint64_t{query_stride} * down + key_stride * across)[0];
      if (kClamps && j % 2 && e == 3) __syncwarp();  // or all 32 would be in flight, and spill
    });
  }
};

// Calls visit(stage) for each tile that is not empty, while the next one is being loaded.
template <bool kOwnsKeys, class Engine, class Visit>
TFBS_DEVICE void ForEachTile(const AttentionParameters& p, Engine& engine, int64_t example, int own,
                             int key_head, int first_head, int heads, const Visit& visit) {
  using T = typename Engine::Element;
  using OwnStage = Stage<T, Engine::kRows, kOwnsKeys>;
  constexpr int kStageBytes = WalkBytes(2 * Engine::kRows, kOwnsKeys) / 2;
  const AttentionInputs& in = p.args.inputs;
  const Visibility visibility{in, p.mask, p.summaries, example, QueryOffset(in, example)};
  const auto other = [&](const Step& step) {
    return kOwnsKeys ? Queries<T>(p.args, example, step.head).From(step.query)
                     : Keys<T>(in, example, key_head).From(step.key);
  };
  Walk<Engine::kRows, kOwnsKeys> walk(visibility, own, first_head, heads, blockIdx.x % p.splits,
                                      p.splits);
  Step step{0, 0, 0, kEmpty};
#pragma unroll 1
  for (int stage = 0;; stage ^= 1) {
    const Step next = walk.Next();
    // A weight of zero would not remove a NaN in a key or value.
    const bool hides_keys = !kOwnsKeys && step.coverage == kPartial;
    if (step.coverage != kEmpty) engine.Arrive(stage, hides_keys);
    if (next.coverage != kEmpty) {
      engine.Request(other(next), stage ^ 1);
      OwnStage{visibility, next, SharedMemory() + Engine::kBytes + (stage ^ 1) * kStageBytes}
          .Prepare(p);
      CommitCopies();
    }
    if (step.coverage != kEmpty) {
      engine.Use(other(step), stage);
      visit(OwnStage{visibility, step, SharedMemory() + Engine::kBytes + stage * kStageBytes});
    }
    if (next.coverage == kEmpty) break;
    step = next;
  }
}

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_KERNELS_ATTENTION_SCORES_CUH_
