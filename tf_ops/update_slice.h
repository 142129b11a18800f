#ifndef TFBS_TF_OPS_UPDATE_SLICE_H_
#define TFBS_TF_OPS_UPDATE_SLICE_H_

namespace tfbs::tf_ops {

// It has no schema, since it needs TensorFlow to hand it its input's buffer.
inline constexpr char kUpdateSlice[] = "TfBlocksparseUpdateSlice";

}  // namespace tfbs::tf_ops

#endif  // TFBS_TF_OPS_UPDATE_SLICE_H_
