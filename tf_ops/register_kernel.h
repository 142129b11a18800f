#ifndef TFBS_TF_OPS_REGISTER_KERNEL_H_
#define TFBS_TF_OPS_REGISTER_KERNEL_H_

#include "tensorflow/core/framework/op_kernel.h"
#include "tf_ops/node.h"

namespace tfbs::tf_ops {

template <class Kernel>
bool RegisterKernelOf(const std::string& op, const char* device, const char* class_name) {
  tf::kernel_factory::OpKernelRegistrar(
      tf::KernelDefBuilder(op.c_str()).Device(device).Build(), class_name,
      [](tf::OpKernelConstruction* context) -> tf::OpKernel* { return new Kernel(context); });
  return true;
}

// Makes `Kernel` serve every op on a device. It takes every dtype, so that a wrong one gets the
// op's own error rather than "no kernel was registered".
template <class Kernel>
bool RegisterKernel(const char* device, const char* class_name, bool with_eager = false) {
  for (const OpSchema& schema : OpSchemas()) {
    RegisterKernelOf<Kernel>(OpName(schema), device, class_name);
    if (with_eager) RegisterKernelOf<Kernel>(EagerName(schema), device, class_name);
  }
  return true;
}

}  // namespace tfbs::tf_ops

#endif  // TFBS_TF_OPS_REGISTER_KERNEL_H_
