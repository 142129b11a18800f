// The mma shapes that Triton does not use. CuTe decides which element each lane holds.
#include <cute/tensor.hpp>

// c[16, 16] = a[16, 32] b[16, 32]^T, by one warp.
template <class Instruction, class Factor, class Sum>
__device__ void Multiply(const Factor* a, const Factor* b, Sum* c) {
  using namespace cute;
  const auto factor_layout = make_layout(Shape<_16, _32>{}, LayoutRight{});
  const Tensor left = make_tensor(make_gmem_ptr(a), factor_layout);
  const Tensor right = make_tensor(make_gmem_ptr(b), factor_layout);
  Tensor result = make_tensor(make_gmem_ptr(c), make_layout(Shape<_16, _16>{}, LayoutRight{}));

  const auto mma = make_tiled_mma(Instruction{});
  auto lane = mma.get_slice(threadIdx.x);
  Tensor own_left = lane.partition_fragment_A(left);
  Tensor own_right = lane.partition_fragment_B(right);
  Tensor sums = lane.partition_fragment_C(result);
  copy(DefaultCopy{}, lane.partition_A(left), own_left);
  copy(DefaultCopy{}, lane.partition_B(right), own_right);
  clear(sums);
  gemm(mma, own_left, own_right, sums);
  copy(DefaultCopy{}, sums, lane.partition_C(result));
}

extern "C" __global__ void turing_float16(const cute::half_t* a, const cute::half_t* b, float* c) {
  Multiply<cute::SM75_16x8x8_F32F16F16F32_TN>(a, b, c);
}

extern "C" __global__ void turing_int8(const int8_t* a, const int8_t* b, int32_t* c) {
  Multiply<cute::SM75_8x8x16_S32S8S8S32_TN>(a, b, c);
}

extern "C" __global__ void ampere_int8(const int8_t* a, const int8_t* b, int32_t* c) {
  Multiply<cute::SM80_16x8x16_S32S8S8S32_TN>(a, b, c);
}
