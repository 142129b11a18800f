// An op library that lets whole models run on the stand-in GPUs, whose memory is host memory: it
// registers TensorFlow's own GPU kernels again, at a higher priority, as its CPU kernels.
#include <memory>
#include <set>
#include <string>

#include "absl/strings/match.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "xla/stream_executor/stream.h"

namespace {

namespace tf = tensorflow;

class HostKernel : public tf::OpKernel {
 public:
  explicit HostKernel(tf::OpKernelConstruction* context) : OpKernel(context) {
    absl::Status status;
    kernel_ =
        tf::CreateOpKernel(tf::DEVICE_CPU, context->device(), context->device()->GetAllocator({}),
                           def(), context->graph_def_version(), &status);
    OP_REQUIRES_OK(context, status);
  }

  void Compute(tf::OpKernelContext* context) override { kernel_->Compute(context); }

 private:
  std::unique_ptr<tf::OpKernel> kernel_;
};

bool NeedsHostKernel(const std::string& name) {
  static const std::set<std::string> kRunAsTheyAre = {
      "Const",  "HostConst", "Identity", "IdentityN",     "Placeholder", "Enter",        "Exit",
      "Switch", "Merge",     "LoopCond", "NextIteration", "NoOp",        "PlaceholderV2"};
  const tf::OpDef* op = nullptr;
  if (name[0] == '_' || absl::StrContains(name, "locksparse") || kRunAsTheyAre.count(name) ||
      !tf::OpRegistry::Global()->LookUpOpDef(name, &op).ok()) {
    return false;
  }
  for (const char* prefix :
       {"AssignAddVariableOp", "AssignSubVariableOp", "ResourceApply", "Random"}) {
    if (absl::StartsWith(name, prefix)) return true;
  }
  for (const auto& attribute : op->attr()) {
    if (attribute.type() == "func" || attribute.type() == "list(func)") return false;
  }
  for (const auto* arguments : {&op->input_arg(), &op->output_arg()}) {
    for (const auto& argument : *arguments) {
      if (argument.is_ref() || argument.type() == tf::DT_RESOURCE ||
          argument.type() == tf::DT_VARIANT) {
        return false;
      }
    }
  }
  return !op->is_stateful();
}

void Register(const tf::KernelDef& original) {
  auto* copy = new tf::KernelDef(original);
  copy->set_priority(original.priority() + 100);
  tf::kernel_factory::OpKernelRegistrar(
      copy, "HostKernel",
      [](tf::OpKernelConstruction* context) -> tf::OpKernel* { return new HostKernel(context); });
}

const bool registered = [] {
  const tf::KernelList kernels = tf::GetAllRegisteredKernels();
  for (const tf::KernelDef& kernel : kernels.kernel()) {
    if (kernel.device_type() == tf::DEVICE_GPU && NeedsHostKernel(kernel.op())) Register(kernel);
  }
  return true;
}();

// The handle of the stream that TensorFlow computes on.
class ComputeStream : public tf::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(tf::OpKernelContext* context) override {
    tf::Tensor* handle = nullptr;
    OP_REQUIRES_OK(context, context->allocate_output(0, {}, &handle));
    handle->scalar<int64_t>()() = reinterpret_cast<int64_t>(
        context->op_device_context()->stream()->platform_specific_handle().stream);
  }
};

REGISTER_OP("ComputeStream").Output("handle: int64").SetIsStateful();
REGISTER_KERNEL_BUILDER(Name("ComputeStream").Device(tf::DEVICE_GPU), ComputeStream);

}  // namespace
