// The XLA custom call that runs any of the ops. Its operands are the node's inputs, and its results
// are the node's outputs and then the workspace. Where XLA has padded an input, a call on the CPU
// has one more operand: an int32 for each input, with the true size of its `RowAxis`.
#ifndef TFBS_TF_OPS_CUSTOM_CALL_H_
#define TFBS_TF_OPS_CUSTOM_CALL_H_

#include <string>

#include "core/op.h"
#include "tensorflow/core/framework/node_def.pb.h"

namespace tfbs::tf_ops {

inline constexpr char kCustomCallTarget[] = "tf_blocksparse";

// The first axis whose size is not 1, or else the rank. The padding of that axis comes after all of
// the true elements, so an op can leave it out without a copy.
int RowAxis(const Shape& shape);

// The call's attributes. They hold no address, so a compiled program is valid in another process.
// `threads` is the number of CPU threads that the workspace was sized for.
std::string CustomCallConfig(const tensorflow::NodeDef& definition, int threads);

}  // namespace tfbs::tf_ops

#endif  // TFBS_TF_OPS_CUSTOM_CALL_H_
