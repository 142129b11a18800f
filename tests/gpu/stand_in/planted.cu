// Small kernels with known bugs, which show what the emulator catches.
#include "cuda/kernels/warpgroup_ptx.cuh"

namespace tfbs::cuda {

struct Planted {
  const float* input;
  float* output;
  int bug;  // 0 for none
};

// Every warp reads what the first one staged. 1 omits the barrier.
TFBS_DEVICE void Barrier(const Planted& p) {
  float* staged = reinterpret_cast<float*>(SharedMemory());
  staged[threadIdx.x] = p.input[threadIdx.x];
  if (p.bug != 1) __syncthreads();
  p.output[threadIdx.x] = staged[threadIdx.x % 32];
}

// Neighbouring lanes swap values through shared memory. 1 omits the __syncwarp after the store, and
// 2 the one before the slots are used again.
TFBS_DEVICE void Exchange(const Planted& p) {
  float* staged = reinterpret_cast<float*>(SharedMemory());
  staged[threadIdx.x] = p.input[threadIdx.x];
  if (p.bug != 1) __syncwarp();
  p.output[threadIdx.x] = staged[threadIdx.x ^ 1];
  if (p.bug != 2) __syncwarp();
  staged[threadIdx.x] = 0;
}

// Not a bug but a stride, in elements, for global memory and then for shared memory.
template <class T>
TFBS_DEVICE void Strided(const Planted& p) {
  T* staged = reinterpret_cast<T*>(SharedMemory());
  staged[threadIdx.x * p.bug] = reinterpret_cast<const T*>(p.input)[threadIdx.x * p.bug];
  __syncthreads();
  reinterpret_cast<T*>(p.output)[threadIdx.x] = staged[0];
}

// A copy through shared memory, with an overrun or a misaligned access at each step.
TFBS_DEVICE void Copy(const Planted& p) {
  uint4* staged = reinterpret_cast<uint4*>(SharedMemory()) + (p.bug == 3);
  const uint4* input = reinterpret_cast<const uint4*>(p.input + (p.bug == 4)) + (p.bug == 1);
  staged[threadIdx.x] = input[threadIdx.x];
  __syncthreads();
  reinterpret_cast<uint4*>(p.output)[threadIdx.x + (p.bug == 2)] = staged[threadIdx.x];
}

// 1 leaves the copy's group pending, and 2 never commits it.
TFBS_DEVICE void AsyncCopy(const Planted& p) {
  uint4* staged = reinterpret_cast<uint4*>(SharedMemory()) + threadIdx.x;
  *staged = {};
  CopyAsync(staged, p.input + 4 * threadIdx.x, true);
  if (p.bug != 2) CommitCopies();
  p.bug == 1 ? WaitForCopies<1>() : WaitForCopies<0>();
  reinterpret_cast<uint4*>(p.output)[threadIdx.x] = *staged;
}

// 1 keeps a lane out of a shuffle that names it.
TFBS_DEVICE void Shuffle(const Planted& p) {
  float value = p.input[threadIdx.x];
  if (p.bug != 1 || threadIdx.x != 5) value = __shfl_xor_sync(0xFFFFFFFF, value, 1);
  __syncthreads();
  p.output[threadIdx.x] = value;
}

// Adds a product of zeros to its input, twice. 1 reads the sum before the wait, 2 omits the first
// wgmma.fence and 3 the second, and 4 omits the fence after the stores to shared memory.
template <int kBug>
TFBS_DEVICE void Warpgroup(const Planted& p) {
  for (int i = threadIdx.x; i < 512; i += blockDim.x)
    reinterpret_cast<uint4*>(SharedMemory())[i] = {};
  if (kBug != 4) PublishToWarpgroups();
  __syncthreads();
  const uint64_t tile = uint64_t{1} << 62 | uint64_t{64} << 32 | SharedAddress(SharedMemory()) / 16;
  float sums[8][4] = {};
#pragma unroll
  for (int round = 0; round < 2; ++round) {
    sums[0][0] += p.input[threadIdx.x];
    Pin(sums);
    if (kBug != 2 + round) BeginWarpgroupMmas();
    WarpgroupMma<true>(Half{}, sums, tile, tile);
    CommitWarpgroupMmas();
    if (kBug != 1) WaitForWarpgroupMmas<0>();
    Pin(sums);
  }
  p.output[threadIdx.x] = sums[0][0];
}

TFBS_DEVICE void Contract(const Planted& p) { p.output[0] = p.input[0] * p.input[1] + p.input[2]; }

// Each input as float16, bfloat16 and float8, and then back from float16.
TFBS_DEVICE void Convert(const Planted& p) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const uint32_t half = PackPair(Half{}, p.input[i], 0);
  reinterpret_cast<uint4*>(p.output)[i] = {half, PackPair(BFloat16{}, p.input[i], 0),
                                           PackFloat8Pair(p.input[i], 0),
                                           __float_as_uint(HalfToFloat(half))};
}

TFBS_DEVICE void ConvertToTf32(const Planted& p) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  p.output[i] = __uint_as_float(RoundToTf32(__float_as_uint(p.input[i])));
}

TFBS_DEFINE_KERNEL(planted_exchange, Planted, 256, 1, Exchange)
TFBS_DEFINE_KERNEL(planted_strided4, Planted, 256, 1, Strided<float>)
TFBS_DEFINE_KERNEL(planted_strided16, Planted, 256, 1, Strided<uint4>)
TFBS_DEFINE_KERNEL(planted_round, Planted, 256, 1, ConvertToTf32)
TFBS_DEFINE_KERNEL(planted_barrier, Planted, 256, 1, Barrier)
TFBS_DEFINE_KERNEL(planted_copy, Planted, 256, 1, Copy)
TFBS_DEFINE_KERNEL(planted_async_copy, Planted, 256, 1, AsyncCopy)
TFBS_DEFINE_KERNEL(planted_shuffle, Planted, 256, 1, Shuffle)
TFBS_DEFINE_KERNEL(planted_warpgroup0, Planted, 256, 1, Warpgroup<0>)
TFBS_DEFINE_KERNEL(planted_warpgroup1, Planted, 256, 1, Warpgroup<1>)
TFBS_DEFINE_KERNEL(planted_warpgroup2, Planted, 256, 1, Warpgroup<2>)
TFBS_DEFINE_KERNEL(planted_warpgroup3, Planted, 256, 1, Warpgroup<3>)
TFBS_DEFINE_KERNEL(planted_warpgroup4, Planted, 256, 1, Warpgroup<4>)
TFBS_DEFINE_KERNEL(planted_contract, Planted, 256, 1, Contract)
TFBS_DEFINE_KERNEL(planted_convert, Planted, 256, 1, Convert)

}  // namespace tfbs::cuda
