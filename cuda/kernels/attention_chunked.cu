// Attention for any dtype, head size and alignment, in little shared memory: heads pass through it
// 64 columns at a time. A block makes 64 columns of the result, so wider heads repeat the scores.
#include "cuda/kernels/attention_passes.cuh"
#include "cuda/kernels/tile.cuh"

namespace tfbs::cuda {

template <class T, bool kTensorCores>
class ChunkedEngine {
 public:
  using Element = T;
  static constexpr int kRows = kStepRows, kColumns = 64, kBytes = ChunkedBytes(sizeof(T));
  static constexpr bool kMayCap = true;

  TFBS_DEVICE ChunkedEngine(const Side<T>& own, int column, bool aligned)
      : own_(own), other_(own), column_(column), aligned_(aligned) {}

  TFBS_DEVICE void Request(const Side<T>&, int) const {}
  TFBS_DEVICE void Use(const Side<T>& other, int) { other_ = other; }
  template <int kPending, class Results>
  TFBS_DEVICE void Wait(Results&) const {}

  TFBS_DEVICE void Arrive(int, bool guard) {
    guard_ = guard;
    Settle();
  }

  template <int kOperand>
  TFBS_DEVICE void Multiply(Scores& scores) const {
    const Deep a{SharedMemory()}, b{SharedMemory() + kBytes / 2};
    ForEach(scores, [](float& score, int, int) { score = 0; });
#pragma unroll 1
    for (int column = 0; column < own_.heads[kOperand].size; column += 64) {
      __syncthreads();
      Fill<true>(a, own_.heads[kOperand], column);
      Fill<true>(b, other_.heads[kOperand], column);
      Add(a, b, scores);
    }
  }

  template <int kOperand>
  TFBS_DEVICE void Accumulate(float (&sums)[8][4], const Scores& scores) const {
    const Deep a{SharedMemory()};
    const Operand<T, 64, 64, false> b{SharedMemory() + kBytes / 2};
    __syncthreads();
    Fill<false>(b, other_.heads[kOperand], column_);
#pragma unroll
    for (int n = 0; n < 16; ++n) {
      const int j = n / 2, half = n % 2;
      Vector<T, 2>::Round({scores[j][2 * half], scores[j][2 * half + 1]})
          .StoreShared(a.At(Row(half), Column(j)));
    }
    float before[8][4];
    ForEach(sums, [&](float sum, int j, int e) { before[j][e] = sum; });
    Add(a, b, sums);
    if (!guard_) return;
    bool finite = true;
    ForEach(sums, [&](float sum, int, int) { finite &= fabsf(sum) < Infinity(); });
    if (finite) return;
    // Once more, without the weights of zero.
    ForEach(sums, [&](float& sum, int j, int e) { sum = before[j][e]; });
#pragma unroll 1
    for (int k = 0; k < 64; ++k) {
      ForEach(sums, [&](float& sum, int j, int e) {
        const float weight = Vector<T, 1>::Load(a.At(Row(e / 2), k))[0];
        if (weight != 0) sum += weight * Vector<T, 1>::Load(b.At(Column(j) + e % 2, k))[0];
      });
    }
  }

  TFBS_DEVICE void Store(const Head<T>& head, float (&sums)[8][4]) const {
    if (aligned_) {
#pragma unroll
      for (int n = 0; n < 16; ++n) {
        const int j = n / 2, half = n % 2, column = column_ + Column(j);
        if (Row(half) >= head.rows || column >= head.size) continue;
        Vector<T, 2>::Round({sums[j][2 * half], sums[j][2 * half + 1]})
            .Store(head.From(Row(half)).data + column);
      }
      return;
    }
    ForEach(sums, [&](float sum, int j, int e) {
      const int row = Row(e / 2), column = column_ + Column(j) + e % 2;
      if (row < head.rows && column < head.size)
        Vector<T, 1>::Round({sum}).Store(head.From(row).data + column);
    });
  }

 private:
  using Deep = Operand<T, 64, 64, true>;

  TFBS_DEVICE static void Settle() {
    CommitCopies();
    WaitForCopies<0>();
    __syncthreads();
  }

  // 64 rows of a head, from a column on.
  template <bool kDeep, class Tile>
  TFBS_DEVICE void Fill(const Tile& tile, const Head<const T>& head, int first) const {
    if (aligned_) {
      const int chunk = threadIdx.x % Tile::kChunks, column = first + chunk * kWide<T>;
#pragma unroll 2
      for (int row = threadIdx.x / Tile::kChunks; row < 64; row += 128 / Tile::kChunks) {
        CopyAsync(tile.Chunk(row, chunk), head.From(row).data + column,
                  row < head.rows && column < head.size);
      }
      return;
    }
    const int column = threadIdx.x % 64;
#pragma unroll 2
    for (int row = threadIdx.x / 64; row < 64; row += 2) {
      const bool inside = row < head.rows && first + column < head.size;
      *(kDeep ? tile.At(row, column) : tile.At(column, row)) =
          inside ? head.From(row).data[first + column] : T{};
    }
  }

  template <class B>
  TFBS_DEVICE void Add(const Deep& a, const B& b, float (&sums)[8][4]) const {
    Settle();
    WarpMultiply<T, kTensorCores, 64>(a, threadIdx.x / 32 * 16, b, 0,
                                      reinterpret_cast<float (&)[1][8][4]>(sums));
  }

  Side<T> own_, other_;
  int column_;
  bool aligned_, guard_ = false;
};

// A block owns a tile of the bias's gradient, and adds up the examples, heads and queries that the
// bias is broadcast over. `slices` counts its tiles of keys.
template <class Engine>
TFBS_DEVICE void BiasGrad(const AttentionParameters& p) {
  using T = typename Engine::Element;
  const AttentionInputs& in = p.args.inputs;
  const int64_t* strides = in.bias_strides;
  const Share<Engine> share(p, strides[1] ? in.heads : 1, false);
  const int64_t examples = strides[0] ? 1 : in.batch, heads = strides[1] ? 1 : in.heads;
  const int64_t tiles = strides[2] ? 1 : CeilDiv(in.query_length, kStepRows);
  const Span keys{share.column, min(share.column + kStepRows, in.key_length) - 1};
  Scores sums = {};
#pragma unroll 1
  for (int64_t n = 0; n < examples * heads * tiles; ++n) {
    const int64_t example = share.example + n / tiles / heads;
    const int head = share.head + n / tiles % heads, query = share.first + n % tiles * kStepRows;
    const Visibility visibility{in, p.mask, p.summaries, example, QueryOffset(in, example)};
    if (visibility.Classify(head, {query, min(query + kStepRows, in.query_length) - 1}, keys) ==
        kEmpty)
      continue;
    const Stage<T, kStepRows, false> stage{
        visibility, {head, query, keys.first, kPartial}, SharedMemory() + Engine::kBytes};
    __syncthreads();
    stage.Prepare(p);
    Engine engine(Queries<T>(p.args, example, head).From(query), 0, p.aligned);
    engine.Use(Keys<T>(in, example, KeyHead(in, head)).From(keys.first), 0);
    Scores scores, grads;
    ScoreGrads<false>(engine, stage, OwnStatistics(StatisticsOf(p, example, head, query)), scores,
                      grads);
    ForEach(sums, [&](float& sum, int j, int e) { sum += grads[j][e]; });
  }

  const int64_t base = share.example * strides[0] + share.head * strides[1] + keys.first;
  if (strides[2]) {
    return ForEach(sums, [&](float sum, int j, int e) {
      const int query = share.first + Row(e / 2), column = Column(j) + e % 2;
      if (query < in.query_length && keys.first + column <= keys.last) {
        StoreOne<T>(p.args.dbias, base + query * strides[2] + column, sum);
      }
    });
  }
  float columns[16];
#pragma unroll
  for (int n = 0; n < 16; ++n) columns[n] = sums[n / 2][n % 2] + sums[n / 2][n % 2 + 2];
  ReduceStrided<Sum>(columns, 4);
#pragma unroll
  for (int n = 0; n < 16; ++n) {
    const int column = Column(n / 2) + n % 2;
    if (threadIdx.x < 4 && keys.first + column <= keys.last)
      StoreOne<T>(p.args.dbias, base + column, columns[n]);
  }
}

TFBS_ATTENTION_CHUNKED_KERNELS(TFBS_DEFINE_KERNEL)

}  // namespace tfbs::cuda
