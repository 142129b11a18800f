// Attention on 16-bit heads of up to 128, whose own side stays in shared memory. Hopper multiplies
// with wgmma, and other chips with mma.sync, from the same tiles.
#include "cuda/kernels/attention_passes.cuh"
#include "cuda/kernels/tile.cuh"
#include "cuda/kernels/warpgroup_ptx.cuh"

namespace tfbs::cuda {

// The exponent bits of a pair.
TFBS_DEVICE constexpr uint32_t Exponents(Half) { return 0x7C007C00; }
TFBS_DEVICE constexpr uint32_t Exponents(BFloat16) { return 0x7F807F80; }

// kRows rows of a head, in panels of 64 columns. Their swizzle is wgmma's of 128 bytes.
template <class T, int kSize, int kRows>
struct Panels {
  static constexpr int kPanelBytes = kRows * 128, kBytes = kSize / 64 * kPanelBytes;

  char* base;

  TFBS_DEVICE char* Chunk(int row, int chunk) const {
    return Operand<T, kRows, 64, true>{base + chunk / 8 * kPanelBytes}.Chunk(row, chunk % 8);
  }

  // Calls visit(shared, global, inside) for this thread's chunks.
  template <int kThreads, class Global, class Visit>
  TFBS_DEVICE void ForEachChunk(const Head<Global>& head, const Visit& visit) const {
    constexpr int kChunks = kSize / 8, kPass = kThreads / kChunks;
    const int chunk = threadIdx.x % kChunks, row = threadIdx.x / kChunks;
    const int rows = 8 * chunk < head.size ? head.rows - row : 0;
    Global* global = head.From(row).data + 8 * chunk;
#pragma unroll
    for (int i = 0; i < kRows; i += kPass) {
      visit(Chunk(row, chunk) + 128 * i, global + int64_t{i} * head.stride, i < rows);
    }
  }

  template <int kThreads>
  TFBS_DEVICE void Request(const Head<const T>& head) const {
    ForEachChunk<kThreads>(head, [](char* shared, const T* global, bool inside) {
      CopyAsync(shared, global, inside);
    });
  }

  // Groups of 8 rows are 1024 bytes apart, and panels kPanelBytes.
  TFBS_DEVICE uint64_t Descriptor(int row, int column) const {
    const uint32_t offset = column / 64 * kPanelBytes + row * 128 + column % 64 * 2;
    const uint32_t low =
        (SharedAddress(base) & 0x3FFFF) / 16 + (offset / 16 | kPanelBytes / 16 << 16);
    return uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | low;
  }
};

template <class T, int kSize, int Rows, int kOwnOperands>
class ResidentEngine {
 public:
  using Element = T;
  static constexpr int kRows = Rows, kColumns = kSize, kThreads = 2 * kRows;
  static constexpr int kBytes = ResidentBytes(kSize, kRows, kOwnOperands);
  static constexpr bool kMayCap = false;

  TFBS_DEVICE ResidentEngine(const Side<T>& own, int, bool) {
#pragma unroll
    for (int i = 0; i < kOwnOperands; ++i) Own(i).template Request<kThreads>(own.heads[i]);
    CommitCopies();
  }

  TFBS_DEVICE void Request(const Side<T>& other, int stage) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) Other(i, stage).template Request<kThreads>(other.heads[i]);
  }

  TFBS_DEVICE void Arrive(int stage, bool guard) const {
    WaitForCopies<0>();
    if (guard) MoveNonFinite(stage);
    if (HasWarpgroupMma()) PublishToWarpgroups();
    __syncthreads();
  }

  TFBS_DEVICE void Use(const Side<T>&, int stage) { stage_ = stage; }

  template <int kOperand>
  TFBS_DEVICE void Multiply(Scores& scores) const {
    const OwnPanels a = Own(kOperand);
    const OtherPanels b = Other(kOperand, stage_);
    if (HasWarpgroupMma()) {
      const int row = __shfl_sync(kAllLanes, threadIdx.x / 128 * 64, 0);  // so that it is uniform
      BeginWarpgroupMmas();
      WarpgroupMma<false>(T{}, scores, a.Descriptor(row, 0), b.Descriptor(0, 0));
#pragma unroll
      for (int k = 16; k < kSize; k += 16)
        WarpgroupMma<true>(T{}, scores, a.Descriptor(row, k), b.Descriptor(0, k));
      return CommitWarpgroupMmas();
    }
    float sums[1][kStepRows / 8][4] = {};
#pragma unroll
    for (int panel = 0; panel < kSize / 64; ++panel) {
      WarpMultiply<T, true, 64>(
          Operand<T, kRows, 64, true>{a.base + panel * a.kPanelBytes}, threadIdx.x / 32 * 16,
          Operand<T, kStepRows, 64, true>{b.base + panel * b.kPanelBytes}, 0, sums);
    }
    ForEach(scores, [&](float& score, int j, int e) { score = sums[0][j][e]; });
  }

  // Two columns of sums are laid out as one operand, so the scores never leave their registers.
  template <int kOperand>
  TFBS_DEVICE void Accumulate(float (&sums)[kSize / 8][4], const Scores& scores) const {
    const OtherPanels b = Other(kOperand, stage_);
    uint32_t a[kStepRows / 16][4];
#pragma unroll
    for (int n = 0; n < kStepRows / 4; ++n) {
      a[n / 4][n % 4] = PackPair(T{}, scores[n / 2][n % 2 * 2], scores[n / 2][n % 2 * 2 + 1]);
    }
    if (HasWarpgroupMma()) {
      Pin(a), Pin(sums);
      BeginWarpgroupMmas();
#pragma unroll
      for (int k = 0; k < kStepRows; k += 16)
        WarpgroupMma(T{}, sums, a[k / 16], b.Descriptor(k, 0));
      return CommitWarpgroupMmas();
    }
#pragma unroll
    for (int k = 0; k < kStepRows; k += 16) {
#pragma unroll
      for (int j = 0; j < kSize / 8; j += 2) {
        uint32_t right[4];
        LoadMatrices<true>(right, b.Chunk(k + threadIdx.x % 16, j + threadIdx.x % 32 / 16));
        Mma(T{}, sums[j], a[k / 16], right[0], right[1]);
        Mma(T{}, sums[j + 1], a[k / 16], right[2], right[3]);
      }
    }
  }

  template <int kPending, int kJ>
  TFBS_DEVICE void Wait(float (&results)[kJ][4]) const {
    if (!HasWarpgroupMma()) return;
    WaitForWarpgroupMmas<kPending>();
    Pin(results);
  }

  // By way of the own side's tile, which makes the stores whole rows.
  TFBS_DEVICE void Store(const Head<T>& head, const float (&sums)[kSize / 8][4]) const {
    WaitForCopies<0>();
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kSize / 4; ++n) {
      const int j = n / 2, half = n % 2;
      reinterpret_cast<uint32_t*>(Own(0).Chunk(Row(half), j))[threadIdx.x % 4] =
          PackPair(T{}, sums[j][2 * half], sums[j][2 * half + 1]);
    }
    __syncthreads();
    Own(0).template ForEachChunk<kThreads>(head, [](char* shared, T* global, bool inside) {
      if (inside) Vector<T, 8>::Load(shared).Store(global);
    });
  }

 private:
  using OwnPanels = Panels<T, kSize, kRows>;
  using OtherPanels = Panels<T, kSize, kStepRows>;

  TFBS_DEVICE static OwnPanels Own(int operand) {
    return {SharedMemory() + operand * OwnPanels::kBytes};
  }
  TFBS_DEVICE static OtherPanels Other(int operand, int stage) {
    return {Own(kOwnOperands).base + (2 * stage + operand) * OtherPanels::kBytes};
  }

  // Clears what is not finite from the operand that is summed: the values, or the keys for dquery.
  // A NaN in the same row of the other one then marks the pairs of that key, for the mask to sort
  // out. Each thread takes the chunks that it copied, so this needs no barrier of its own.
  TFBS_DEVICE void MoveNonFinite(int stage) const {
    constexpr int kSummed = kOwnOperands == 1, kChunks = kSize / 8;
    constexpr int kToOther = kSummed ? -OtherPanels::kBytes : OtherPanels::kBytes;
    char* const first = Other(kSummed, stage).Chunk(threadIdx.x / kChunks, threadIdx.x % kChunks);
#pragma unroll
    for (int row = 0; row < kStepRows; row += kThreads / kChunks) {
      char* const chunk = first + 128 * row;
      uint32_t carries = 0;  // into a sign, from an exponent of all ones
#pragma unroll
      for (uint32_t pair : Vector<T, 8>::Load(chunk).words) {
        carries |= (pair & Exponents(T{})) + (0x80008000 - Exponents(T{}));
      }
      if ((carries & 0x80008000) == 0) continue;
      *reinterpret_cast<uint4*>(chunk) = uint4{};
      *reinterpret_cast<uint32_t*>(chunk + kToOther) = kNanWord;
    }
  }

  int stage_ = 0;
};

TFBS_DEVICE void SummarizeKeys(const AttentionParameters& p) {
  const AttentionInputs& in = p.args.inputs;
  const int64_t index = int64_t{blockIdx.x} * kPrepareThreads + threadIdx.x;
  if (index < in.batch * SummariesPerExample(in)) p.summaries[index] = Summarize(in, index);
}

TFBS_DEVICE void PrepareDynamicMask(const DynamicMask& mask) {
  const int64_t tile = int64_t{blockIdx.x} * kPrepareThreads + threadIdx.x;
  if (tile >= mask.num_tiles()) return;
  const int64_t row = tile / mask.key_tiles();
  mask.Prepare(row / mask.query_tiles(), row % mask.query_tiles(), tile % mask.key_tiles());
}

// A block takes a row of [batch, heads, queries], and a thread a column.
template <class T>
TFBS_DEVICE void MergeSplits(const AttentionParameters& p) {
  static_assert(kPrepareThreads >= kMaxHeadSize);
  const AttentionInputs& in = p.args.inputs;
  const int64_t row = blockIdx.x, example = row / in.query_length / in.heads;
  const int query = row % in.query_length, head = row / in.query_length % in.heads;
  const int column = threadIdx.x, step = 2 + in.value_size;
  const float* partials = p.partials + row * p.splits * step;
  float peak = -Infinity(), total = 0, sum = 0;
  for (int split = 0; split < p.splits; ++split) peak = fmaxf(peak, partials[split * step]);
  for (int split = 0; split < p.splits; ++split, partials += step) {
    const float weight = Exp2((partials[0] - (peak == -Infinity() ? 0 : peak)) * kLog2E);
    total += weight * partials[1];
    if (column < in.value_size) sum += weight * partials[2 + column];
  }
  const bool blind = total == 0;
  if (column == 0) {
    p.logsumexp.as<float>()[2 * row] = blind ? 0 : peak;
    p.logsumexp.as<float>()[2 * row + 1] = blind ? kBlind : logf(total);
  }
  if (column >= in.value_size) return;
  sum = blind ? 0 : sum / total;
  StoreOne<T>(p.output,
              ((example * in.query_length + query) * in.heads + head) * in.value_size + column,
              p.mask.Knows(query + QueryOffset(in, example)) ? sum : __uint_as_float(kNanWord));
}

// A block fills one QueryStatistics, with four threads a query.
template <class T>
TFBS_DEVICE void PrepareStatistics(const AttentionParameters& p) {
  static_assert(kPrepareThreads == 4 * kStepRows);
  const AttentionInputs& in = p.args.inputs;
  const unsigned head = blockIdx.x % in.heads, item = blockIdx.x / in.heads, tile = item % p.tiles;
  const int64_t example = item / p.tiles, sequence = example * in.heads + head;
  const int row = threadIdx.x / 4, query = tile * kStepRows + row;
  const int64_t base = ((example * in.query_length + query) * in.heads + head) * in.value_size;
  float delta[1] = {};
  const auto add = [&](auto vector) {
    constexpr int N = sizeof(vector) / sizeof(float);
#pragma unroll 4
    for (int i = threadIdx.x % 4 * N; i < in.value_size && query < in.query_length; i += 4 * N) {
      const auto y = Vector<T, N>::Load(p.args.output.as<const T>() + base + i);
      const auto dy = Vector<T, N>::Load(p.args.doutput.as<const T>() + base + i);
#pragma unroll
      for (int n = 0; n < N; ++n) delta[0] += y[n] * dy[n];
    }
  };
  p.aligned ? add(Vector<float, kWide<T>>{}) : add(Vector<float, 1>{});
  ReduceLanes<Sum>(delta, 1, 4);
  if (threadIdx.x % 4 != 0) return;
  float shift = 0, logarithm = Infinity();
  if (query < in.query_length) {
    const float* pair =
        p.args.logsumexp.as<const float>() + 2 * (sequence * in.query_length + query);
    shift = pair[0], logarithm = pair[1];
    if (p.args.dlogsumexp) {
      delta[0] -= p.args.dlogsumexp.as<const float>()[sequence * in.query_length + query];
    }
  }
  QueryStatistics& statistics = p.statistics[sequence * p.tiles + tile];
  statistics.offset[row] = (in.bias ? logarithm : logarithm + shift) * kLog2E;
  statistics.shift[row] = shift;
  statistics.delta[row] = delta[0];
}

TFBS_ATTENTION_RESIDENT_KERNELS(TFBS_DEFINE_KERNEL)

}  // namespace tfbs::cuda
