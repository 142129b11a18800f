#include "cuda/kernels/wide_product.cuh"

namespace tfbs::cuda {

TFBS_CONV_KERNELS(TFBS_DEFINE_KERNEL)

}  // namespace tfbs::cuda
