// The tile routine: a pipeline of operand tiles in shared memory, multiplied on tensor cores or
// with FMAs. Both leave their sums in the layout of mma.sync, so they share loaders and epilogues.
#ifndef TFBS_CUDA_KERNELS_TILE_CUH_
#define TFBS_CUDA_KERNELS_TILE_CUH_

#include "cuda/kernels/vector.cuh"

namespace tfbs::cuda {

// An operand of kSize rows (of A) or columns (of B) by kDepth, in 16-byte chunks that are swizzled
// so that no warp-wide access hits a bank twice. kDeep says that depth is the contiguous axis.
template <class T, int kSize, int kDepth, bool kDeep>
struct Operand {
  static constexpr int kRows = kDeep ? kSize : kDepth;
  static constexpr int kChunks = (kDeep ? kDepth : kSize) / kWide<T>;
  static constexpr int kBytes = kRows * kChunks * 16;

  char* base;

  TFBS_DEVICE char* Chunk(int row, int chunk) const {
    int key = kChunks >= 8 ? row % 8 : row / (8 / kChunks) % kChunks;
    // These are read word by word, 4 rows by 8 words at a time.
    if constexpr (!kDeep && sizeof(T) == 4) key = kChunks >= 8 ? row % 4 * 2 : row & 2;
    // Attention stores its scores into these, two chunks of each of 4 rows at a time.
    if constexpr (kDeep && sizeof(T) == 4 && kChunks > 8) key = row % 4 * 2 + row / 4 % 2;
    return base + (row * kChunks + (chunk ^ key)) * 16;
  }

  TFBS_DEVICE T* At(unsigned index, unsigned depth) const {
    const unsigned column = kDeep ? depth : index;
    return reinterpret_cast<T*>(Chunk(kDeep ? index : depth, column / kWide<T>)) +
           column % kWide<T>;
  }

  // The mma.sync fragments of 16 rows or columns, 32 bytes deep. For A, r is its one fragment. For
  // B, r[0], r[1] are for the first 8 columns and r[2], r[3] for the next.
  template <bool kIsA>
  TFBS_DEVICE void Fragments(int index, int depth, uint32_t (&r)[4]) const {
    const int lane = threadIdx.x % 32;
    constexpr int kHalf = kWide<T>;
    if constexpr (kDeep || sizeof(T) == 2) {
      const int low = lane / 8 % 2, high = lane / 16;
      index += 8 * (kIsA ? low : high), depth += kHalf * (kIsA ? high : low);
      LoadMatrices<!kDeep>(r, kDeep ? At(index + lane % 8, depth) : At(index, depth + lane % 8));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        r[i] = __float_as_uint(*At(index + 8 * (kIsA ? i % 2 : i / 2) + lane / 4,
                                   depth + kHalf * (kIsA ? i / 2 : i % 2) + lane % 4));
      }
    }
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (uint32_t& word : r) word = RoundToTf32(word);
    }
  }

  // N adjacent rows or columns, 4 deep, as floats.
  template <int N>
  TFBS_DEVICE void Values(int index, int depth, float (&values)[N][4]) const {
    if constexpr (kDeep) {
#pragma unroll
      for (int i = 0; i < N; ++i) Load(At(index + i, depth), values[i]);
    } else {
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const auto run = Vector<T, N>::Load(At(index, depth + k));
#pragma unroll
        for (int i = 0; i < N; ++i) values[i][k] = run[i];
      }
    }
  }
};

// A warp's 16 kI by 8 kJ sums. sums[i][j][e] is row 16 i + 8 (e / 2) + lane / 4 and column
// 8 j + 2 (lane % 4) + e % 2. This adds the product of A's rows and B's columns from there on.
template <class T, bool kTensorCores, int kDepth, int kI, int kJ, class A, class B>
TFBS_DEVICE void WarpMultiply(const A& a, int row, const B& b, int column,
                              float (&sums)[kI][kJ][4]) {
  if constexpr (kTensorCores) {
#pragma unroll
    for (int depth = 0; depth < kDepth; depth += 2 * kWide<T>) {
      uint32_t left[kI][4];
#pragma unroll
      for (int i = 0; i < kI; ++i) a.template Fragments<true>(row + 16 * i, depth, left[i]);
#pragma unroll
      for (int j = 0; j < kJ; j += 2) {
        uint32_t right[4];
        b.template Fragments<false>(column + 8 * j, depth, right);
#pragma unroll
        for (int i = 0; i < kI; ++i) {
          Mma(T{}, sums[i][j], left[i], right[0], right[1]);
          Mma(T{}, sums[i][j + 1], left[i], right[2], right[3]);
        }
      }
    }
  } else {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int depth = 0; depth < kDepth; depth += 4) {
      float left[2 * kI][1][4];
#pragma unroll
      for (int i = 0; i < 2 * kI; ++i) a.Values(row + 8 * i + lane / 4, depth, left[i]);
#pragma unroll
      for (int j = 0; j < kJ; ++j) {
        float right[2][4];
        b.Values(column + 8 * j + lane % 4 * 2, depth, right);
#pragma unroll
        for (int n = 0; n < 16 * kI; ++n) {
          const int k = n / (4 * kI), i = n / 4 % kI, e = n % 4;
          sums[i][j][e] += left[2 * i + e / 2][0][k] * right[e % 2][k];
        }
      }
    }
  }
}

// One block's Shape::kM by Shape::kN product.
template <class T, bool kTensorCores, class Shape, bool kDeepA, bool kDeepB>
struct Tile {
  static constexpr int kDepth = Shape::kDepthBytes / sizeof(T);
  using A = Operand<T, Shape::kM, kDepth, kDeepA>;
  using B = Operand<T, Shape::kN, kDepth, kDeepB>;

  // Calls load(step, a, b) for each step in order, some steps ahead of their use, and leaves the
  // product in shared memory for Results.
  template <class Loader>
  TFBS_DEVICE static void Multiply(int steps, const Loader& load) {
    constexpr int kStages = Shape::kStages;
    constexpr int kI = Shape::kM / Shape::kWarpsM / 16, kJ = Shape::kN / Shape::kWarpsN / 8;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int row = warp / Shape::kWarpsN * 16 * kI, column = warp % Shape::kWarpsN * 8 * kJ;
    float sums[kI][kJ][4] = {};
    int stage = 0;  // the one to fill; the one after it is the oldest
#pragma unroll 1
    for (int step = 1 - kStages; step < steps; ++step) {
      if (step >= 0) {
        WaitForCopies<kStages - 2>();
        __syncthreads();
      }
      char* base = SharedMemory() + stage * (A::kBytes + B::kBytes);
      if (step + kStages - 1 < steps) load(step + kStages - 1, A{base}, B{base + A::kBytes});
      CommitCopies();
      stage = stage + 1 == kStages ? 0 : stage + 1;
      if (step < 0) continue;
      base = SharedMemory() + stage * (A::kBytes + B::kBytes);
      WarpMultiply<T, kTensorCores, kDepth>(A{base}, row, B{base + A::kBytes}, column, sums);
    }
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kI * kJ * 2; ++n) {
      const int i = n / (2 * kJ), j = n / 2 % kJ, half = n % 2;
      Vector<float, 2>::Round({sums[i][j][2 * half], sums[i][j][2 * half + 1]})
          .StoreShared(Result(row + 16 * i + 8 * half + lane / 4, column + 8 * j + lane % 4 * 2));
    }
    __syncthreads();
  }

  // Half a warp writes 8 columns of 4 rows, which the swizzle spreads over the 32 banks. Rows of 16
  // columns fill the banks in pairs.
  TFBS_DEVICE static float* Result(int row, int column) {
    const int key = Shape::kN == 16 ? row / 2 % 2 : row % 4;
    return reinterpret_cast<float*>(SharedMemory()) + row * Shape::kN + (column ^ 8 * key);
  }

  // This thread's N columns in Results.
  template <int N>
  TFBS_DEVICE static int ResultColumn() {
    return threadIdx.x * N % Shape::kN;
  }

  // Calls visit(row, values) for this thread's share of the first `rows` rows.
  template <int N, class Visit>
  TFBS_DEVICE static void Results(int rows, const Visit& visit) {
#pragma unroll 2
    for (int row = threadIdx.x * N / Shape::kN; row < rows;
         row += Shape::kThreads * N / Shape::kN) {
      float values[N];
      Load(Result(row, ResultColumn<N>()), values);
      visit(row, values);
    }
  }
};

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_KERNELS_TILE_CUH_
