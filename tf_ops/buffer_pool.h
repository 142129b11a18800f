#ifndef TFBS_TF_OPS_BUFFER_POOL_H_
#define TFBS_TF_OPS_BUFFER_POOL_H_

#include "tensorflow/core/framework/allocator.h"

namespace tfbs::tf_ops {

// Without oneDNN, TensorFlow's allocator on the CPU is malloc, which hands large buffers back to
// the system. Faulting their pages in again takes longer than most convolutions. So this gives an
// allocator that keeps a bounded amount of them, or null where `own` is good as it is.
tensorflow::Allocator* BufferPoolFor(tensorflow::Allocator* own, int64_t bytes);

}  // namespace tfbs::tf_ops

#endif  // TFBS_TF_OPS_BUFFER_POOL_H_
