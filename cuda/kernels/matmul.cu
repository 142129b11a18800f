#include "cuda/kernels/wide_product.cuh"

namespace tfbs::cuda {

template <class T>
TFBS_DEVICE void JoinSegments(const JoinParameters& p) {
  const int64_t id = int64_t{blockIdx.x} * kHelperThreads + threadIdx.x;
  const int64_t slot_size = p.rows * p.out_block, element = id % slot_size;
  if (id / slot_size >= p.num_lines) return;
  const Segment line = p.lines[id / slot_size];
  const int64_t output = int64_t{line.line} * p.out_block + element % p.out_block;
  if (output >= p.outputs) return;
  float sum[1] = {}, bias[1] = {};
  for (int slot = line.begin; slot < line.end; ++slot)
    sum[0] += p.partials[slot * slot_size + element];
  if (p.epilogue.bias) LoadEither<T>(p.epilogue.bias, output, bias);
  Finish<T>(p.epilogue, element / p.out_block * p.outputs + output, bias, sum);
}

template <class T>
TFBS_DEVICE void TakePart(const PartParameters& p) {
  const int64_t id = int64_t{blockIdx.x} * kHelperThreads + threadIdx.x;
  if (id >= p.rows * p.width) return;
  const float bias[1] = {};
  float value[1] = {LoadOne<T>(p.whole, id / p.width * p.outputs + p.first + id % p.width)};
  Finish<T>(p.epilogue, id, bias, value);
}

// Each warp compacts a segment, if there is one left, and then scales its share of the weights.
template <class T>
TFBS_DEVICE void ApplyGate(const GateParameters& p) {
  const int64_t id = int64_t{blockIdx.x} * kHelperThreads + threadIdx.x;
  const int lane = threadIdx.x % 32;
  if (id / 32 < p.num_segments) {
    Segment segment = p.segments[id / 32];
    int end = segment.begin;
    for (int first = segment.begin; first < segment.end; first += 32) {
      const bool listed = first + lane < segment.end;
      const BlockEntry entry = listed ? p.entries[first + lane] : BlockEntry{};
      const bool open = listed && LoadOne<T>(p.gate, entry.block) != 0;
      const unsigned votes = __ballot_sync(kAllLanes, open);
      if (open) p.open_entries[end + __popc(votes & ((1u << lane) - 1))] = entry;
      end += __popc(votes);
    }
    segment.end = end;
    if (lane == 0) p.open_segments[id / 32] = segment;
  }
  const int64_t warps = int64_t{gridDim.x} * (kHelperThreads / 32);
  const int64_t runs = CeilDiv(p.block_size, kGateRun);
  for (int64_t run = id / 32; run < p.num_blocks * runs; run += warps) {
    const int64_t block = run / runs, first = block * p.block_size + run % runs * kGateRun;
    const int size = min(int64_t{kGateRun}, (block + 1) * p.block_size - first);
    const float gate = LoadOne<T>(p.gate, block);
    if (gate == 0) continue;
    float values[kGateRun / 32][1];
#pragma unroll
    for (int i = 0; i < kGateRun; i += 32) {
      if (i + lane < size) Load(p.blocks.as<const T>() + first + i + lane, values[i / 32]);
    }
#pragma unroll
    for (int i = 0; i < kGateRun; i += 32) {
      if (i + lane < size) Store(p.scaled.as<T>() + first + i + lane, {values[i / 32][0] * gate});
    }
  }
}

// The sum of the lanes up to this one.
TFBS_DEVICE int64_t WarpScan(int64_t value) {
  const int lane = threadIdx.x;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int64_t before = __shfl_sync(kAllLanes, value, max(lane - step, 0));
    if (lane >= step) value += before;
  }
  return value;
}

TFBS_DEVICE void IndexGroups(const IndexGroupsParameters& p) {
  const GroupIndex& index = p.index;
  int64_t rows = 0, tiles = 0;
  if (threadIdx.x == 0) index.rows[0] = index.tiles[0] = 0;
  for (int64_t first = 0; first < index.count; first += 32) {
    const int64_t group = first + threadIdx.x;
    const int64_t asked = group < index.count ? p.sizes.as<const int64_t>()[group] : 0;
    const int64_t size = min(max(asked, int64_t{0}), p.rows), sum = rows + WarpScan(size);
    const int64_t end = min(sum, p.rows);
    const int64_t end_tile = tiles + WarpScan(CeilDiv(end - min(sum - size, p.rows), p.height));
    if (group < index.count) index.rows[group + 1] = end, index.tiles[group + 1] = end_tile;
    rows = __shfl_sync(kAllLanes, end, 31);
    tiles = __shfl_sync(kAllLanes, end_tile, 31);
  }
}

TFBS_MATMUL_KERNELS(TFBS_DEFINE_KERNEL)

}  // namespace tfbs::cuda
