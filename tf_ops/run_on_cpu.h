#ifndef TFBS_TF_OPS_RUN_ON_CPU_H_
#define TFBS_TF_OPS_RUN_ON_CPU_H_

#include "cpu/backend.h"

namespace tfbs::tf_ops {

// As cpu::Run, with the process's kept scratch unless another op is using that.
Status RunOnCpu(const Op& op, const Tensors& inputs, const Tensors& outputs, void* workspace,
                const cpu::Threads& threads);

}  // namespace tfbs::tf_ops

#endif  // TFBS_TF_OPS_RUN_ON_CPU_H_
