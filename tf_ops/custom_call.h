// The XLA custom call that runs any of the ops. Its operands are the node's inputs, and its results
// are the node's outputs and then the workspace.
#ifndef TFBS_TF_OPS_CUSTOM_CALL_H_
#define TFBS_TF_OPS_CUSTOM_CALL_H_

#include <string>

#include "tensorflow/core/framework/node_def.pb.h"

namespace tfbs::tf_ops {

inline constexpr char kCustomCallTarget[] = "tf_blocksparse";

// The call's attributes. They hold no address, so a compiled program is valid in another process.
// `threads` is the number of CPU threads that the workspace was sized for.
std::string CustomCallConfig(const tensorflow::NodeDef& definition, int threads);

}  // namespace tfbs::tf_ops

#endif  // TFBS_TF_OPS_CUSTOM_CALL_H_
