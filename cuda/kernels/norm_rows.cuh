// How the norm kernels find their rows and parameters, forward and backward.
#ifndef TFBS_CUDA_KERNELS_NORM_ROWS_CUH_
#define TFBS_CUDA_KERNELS_NORM_ROWS_CUH_

#include "cuda/kernels/norm.h"
#include "cuda/kernels/reduce.cuh"

namespace tfbs::cuda {

// A per-feature parameter as float, read from global memory: `offset` plus its value or `absent`.
template <class T>
struct Parameter {
  Input array;
  float absent = 0, offset = 0;

  template <int N>
  TFBS_DEVICE void Get(int64_t feature, float (&values)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = absent;
    if (array) LoadEither<T>(array, feature, values);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += offset;
  }
};

// A thread's share of resident rows: vectors rank, rank + team, ... of N elements each.
template <int N>
struct ResidentThread {
  static constexpr int kRun = N < 4 ? N : 4;  // floats in one access to shared memory

  const NormSpec& spec;
  const ResidentGrid& grid;
  int width, rank, team_index, teams, group, block;

  TFBS_DEVICE ResidentThread(const NormSpec& spec, const ResidentGrid& grid)
      : spec(spec),
        grid(grid),
        width(spec.width),
        rank(threadIdx.x % grid.team),
        team_index(threadIdx.x / grid.team),
        teams(blockDim.x / grid.team),
        group(blockIdx.x / grid.blocks_per_group),
        block(blockIdx.x % grid.blocks_per_group) {}

  TFBS_DEVICE int Column(int vector) const { return (rank + vector * grid.team) * N; }

  // Calls visit(row, base, width, has_next) for each of its rows. Barriers need every team in every
  // round, so one that has run out gets a width of zero. The next row is grid.stride further on.
  template <class Visit>
  TFBS_DEVICE void ForEachRow(const Visit& visit) const {
    uint32_t row = (block * teams + team_index) * static_cast<uint32_t>(spec.groups) + group;
    for (int round = grid.rounds; round > 0; --round, row += grid.row_step) {
      visit(row, uint64_t{row} * static_cast<uint32_t>(width), row < grid.rows ? width : 0,
            row + grid.row_step < grid.rows);
    }
  }

  // Calls visit(index) every 32 bytes of the next row, whose elements take `bytes` each.
  // Unrolled, its addresses would be kept in registers from row to row.
  template <class Visit>
  TFBS_DEVICE void ForNextRow(int64_t base, int bytes, const Visit& visit) const {
    const int sector = 32 / bytes;
#pragma unroll 1
    for (uint32_t column = rank * sector; column < spec.width; column += grid.team * sector) {
      visit(base + grid.stride + column);
    }
  }

  // Where a parameter lies in shared memory.
  TFBS_DEVICE float* Slot(int slot) const {
    return reinterpret_cast<float*>(SharedMemory() + kTeamScratchBytes) + slot * grid.capacity;
  }

  // The halves of 8-element vectors are kept apart, so that 16-byte accesses do not share banks.
  TFBS_DEVICE int Position(int column, int i) const {
    return N == 8 ? column / 2 + i / 4 * (grid.capacity / 2) + i % 4 : column + i;
  }

  TFBS_DEVICE void Get(int slot, int column, float (&values)[N]) const {
#pragma unroll
    for (int i = 0; i < N; i += kRun) {
      const auto run = Vector<float, kRun>::Load(Slot(slot) + Position(column, i));
#pragma unroll
      for (int j = 0; j < kRun; ++j) values[i + j] = run[j];
    }
  }

  TFBS_DEVICE void Set(int slot, int column, const float (&values)[N]) const {
#pragma unroll
    for (int i = 0; i < N; i += kRun) {
      Vector<float, kRun> run;
#pragma unroll
      for (int j = 0; j < kRun; ++j) run.words[j] = __float_as_uint(values[i + j]);
      run.StoreShared(Slot(slot) + Position(column, i));
    }
  }

  // The whole block copies its group's part of a parameter; a barrier must follow.
  template <class T>
  TFBS_DEVICE void Stage(int slot, const Parameter<T>& parameter) const {
    for (int column = threadIdx.x * N; column < width; column += blockDim.x * N) {
      float values[N];
      parameter.Get(group * spec.width + column, values);
      Set(slot, column, values);
    }
  }
};

// A thread's share of a streamed row.
template <int N>
struct StreamedThread {
  const NormSpec& spec;
  int lanes;
  bool active;  // false past the last inner position, where it only takes part in reductions
  int64_t first_feature, first_index, row;

  TFBS_DEVICE StreamedThread(const NormSpec& spec, const StreamedGrid& grid)
      : spec(spec), lanes(grid.lanes) {
    const int64_t tiles = CeilDiv(spec.inner, lanes), slab = blockIdx.x / tiles;
    const int64_t inner = blockIdx.x % tiles * lanes + threadIdx.x % lanes;
    const int64_t group = slab % spec.groups;
    active = inner < spec.inner;
    first_feature = group * spec.width;
    first_index = slab * spec.width * spec.inner + inner;
    row = (slab / spec.groups * spec.inner + inner) * spec.groups + group;
  }

  TFBS_DEVICE bool leads() const { return active && static_cast<int>(threadIdx.x) < lanes; }

  // Calls visit(feature, index) for each of its vectors.
  template <class Visit>
  TFBS_DEVICE void ForEach(const Visit& visit) const {
    if (!active) return;
    const int step = blockDim.x / lanes * N;
#pragma unroll(N == 1 ? 4 : 1)
    for (int64_t column = threadIdx.x / lanes * N; column < spec.width; column += step) {
      visit(first_feature + column, first_index + column * spec.inner);
    }
  }
};

// `index` is a multiple of N, so its high half holds for the whole vector.
template <int N>
TFBS_DEVICE void Drop(const Dropout& dropout, uint64_t key, int64_t index, float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const uint32_t bits = DropoutBits<uint32_t>(key, index + i, index >> 32);
    values[i] = bits >= dropout.threshold ? values[i] * dropout.scale : 0;
  }
}

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_KERNELS_NORM_ROWS_CUH_
