// The OpKernels, which run an op eagerly and in a graph that XLA does not compile.
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/tensor_float_32_utils.h"
#include "tensorflow/core/platform/threadpool.h"
#include "tf_ops/buffer_pool.h"
#include "tf_ops/register_kernel.h"
#include "tf_ops/run_on_cpu.h"
#include "xla/stream_executor/stream.h"

namespace tfbs::tf_ops {
namespace {

class Kernel : public tf::OpKernel {
 public:
  explicit Kernel(tf::OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, node_.Init(context->def()));
  }

  void Compute(tf::OpKernelContext* context) final {
    if (!node_.is_eager()) return ComputeWith(node_, context);
    const int first = node_.input_slots().size();
    const tf::Tensor& options = context->input(first);
    OP_REQUIRES(context, options.dims() == 0,
                absl::InvalidArgumentError("options must be a scalar"));
    EncodedPlan plan;
    if (first + 1 < context->num_inputs()) {
      const auto pair = context->input(first + 1).flat<tf::tstring>();
      OP_REQUIRES(context, pair.size() == 2,
                  absl::InvalidArgumentError("plan must be two strings"));
      plan = {pair(1), pair(0)};
    }
    Node node = node_;
    OP_REQUIRES_OK(context, node.SetAttributes(options.scalar<tf::tstring>()(), plan));
    ComputeWith(node, context);
  }

 protected:
  const OpSchema& schema() const { return node_.schema(); }

  virtual bool is_on_cpu() const = 0;
  virtual int64_t WorkspaceBytes(tf::OpKernelContext* context, const Op& op, const Tensors& inputs,
                                 const Tensors& outputs) const = 0;
  virtual Status Run(tf::OpKernelContext* context, const Op& op, const Tensors& inputs,
                     const Tensors& outputs, void* workspace) const = 0;

 private:
  void ComputeWith(const Node& node, tf::OpKernelContext* context) const {
    Tensors inputs = node.blank_inputs(), outputs;
    for (size_t i = 0; i < node.input_slots().size(); ++i) {
      const tf::Tensor& given = context->input(i);
      Tensor& input = inputs[node.input_slots()[i]];
      const auto sizes = given.shape().dim_sizes();
      input.shape.assign(sizes.begin(), sizes.end());
      input.data = given.data();
    }
    OP_REQUIRES_OK(context, node.Infer(inputs, outputs));
    for (int i = 0; i < context->num_outputs(); ++i) {
      OP_REQUIRES_OK(context, Allocate(node, context, i, outputs[node.output_slots()[i]]));
    }
    tf::Tensor workspace;
    if (const int64_t bytes = WorkspaceBytes(context, node.op(), inputs, outputs)) {
      OP_REQUIRES_OK(context, AllocateTensor(context, tf::DT_INT8, {bytes}, {}, workspace));
    }
    OP_REQUIRES_OK(context,
                   ToTensorFlow(Run(context, node.op(), inputs, outputs, workspace.data())));
  }

  // Takes over an input's buffer if the schema allows it and nothing else holds that buffer.
  absl::Status Allocate(const Node& node, tf::OpKernelContext* context, int index,
                        Tensor& output) const {
    absl::InlinedVector<int, 2> donors;
    for (const OpSchema::Alias& alias : node.op().schema().aliases) {
      if (alias.output != node.output_slots()[index] || (alias.only_on_cpu && !is_on_cpu()))
        continue;
      for (size_t i = 0; i < node.input_slots().size(); ++i) {
        if (alias.input == node.input_slots()[i]) donors.push_back(i);
      }
    }
    tf::TensorShape shape;
    TF_RETURN_IF_ERROR(tf::TensorShape::BuildTensorShape(output.shape, &shape));
    for (int donor : donors) {
      tf::Tensor* tensor = nullptr;
      if (!context->forward_input_to_output_with_shape(donor, index, shape, &tensor)) continue;
      output.data = tensor->data();
      return absl::OkStatus();
    }
    tf::Tensor tensor;
    TF_RETURN_IF_ERROR(AllocateTensor(context, context->expected_output_dtype(index), shape,
                                      context->output_alloc_attr(index), tensor));
    output.data = tensor.data();
    context->set_output(index, std::move(tensor));
    return absl::OkStatus();
  }

  static absl::Status AllocateTensor(tf::OpKernelContext* context, tf::DataType dtype,
                                     const tf::TensorShape& shape,
                                     tf::AllocatorAttributes attributes, tf::Tensor& tensor) {
    const int64_t bytes = shape.num_elements() * tf::DataTypeSize(dtype);
    if (tf::Allocator* pool = BufferPoolFor(context->device()->GetAllocator(attributes), bytes)) {
      tensor = tf::Tensor(pool, dtype, shape);
      if (tensor.IsInitialized()) return absl::OkStatus();
    }
    return context->allocate_temp(dtype, shape, &tensor, attributes);
  }

  Node node_;
};

class CpuKernel final : public Kernel {
 public:
  using Kernel::Kernel;

  // TensorFlow hands an expensive op to another of its threads whenever two ops are ready. In an
  // optimised model, waking that thread only takes a core from the op that is running.
  bool IsExpensive() override { return !cpu::IsInOptimizedModels(schema()); }

 private:
  bool is_on_cpu() const override { return true; }

  static const auto& Pool(tf::OpKernelContext* context) {
    return *context->device()->tensorflow_cpu_worker_threads();
  }

  int64_t WorkspaceBytes(tf::OpKernelContext* context, const Op& op, const Tensors& inputs,
                         const Tensors& outputs) const override {
    return cpu::WorkspaceBytesNow(op, inputs, outputs, Pool(context).num_threads);
  }

  Status Run(tf::OpKernelContext* context, const Op& op, const Tensors& inputs,
             const Tensors& outputs, void* workspace) const override {
    const auto schedule = [workers = Pool(context).workers](std::function<void()> work) {
      workers->Schedule(std::move(work));
    };
    return RunOnCpu(op, inputs, outputs, workspace, {Pool(context).num_threads, schedule});
  }
};

class GpuKernel final : public Kernel {
 public:
  using Kernel::Kernel;

 private:
  bool is_on_cpu() const override { return false; }

  int64_t WorkspaceBytes(tf::OpKernelContext*, const Op& op, const Tensors& inputs,
                         const Tensors& outputs) const override {
    return cuda::WorkspaceBytes(op, inputs, outputs);
  }

  Status Run(tf::OpKernelContext* context, const Op& op, const Tensors& inputs,
             const Tensors& outputs, void* workspace) const override {
    void* stream = context->op_device_context()->stream()->platform_specific_handle().stream;
    return cuda::Run(op, inputs, outputs, workspace,
                     {stream, tf::tensor_float_32_execution_enabled()});
  }
};

[[maybe_unused]] const bool kOnCpu = RegisterKernel<CpuKernel>(tf::DEVICE_CPU, "CpuKernel", true);
// In a build without CUDA, TensorFlow then places the ops on the CPU.
[[maybe_unused]] const bool kOnGpu =
    !cuda::Architectures().empty() && RegisterKernel<GpuKernel>(tf::DEVICE_GPU, "GpuKernel", true);

}  // namespace
}  // namespace tfbs::tf_ops
