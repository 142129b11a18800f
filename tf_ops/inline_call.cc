// Runs a function on the thread that calls it eagerly, one op after another.
//
// TensorFlow hands every call of a function to another thread, and wakes the caller when that ends.
// With its work on each captured tensor, that takes a tenth of a MobileNet's time. It runs a single
// op on the caller's thread, however, so here the whole function is one op.
//
// The function is held by a resource, which is freed with its handle. As an attribute of the op, it
// would stay in TensorFlow's cache of kernels for ever. Neither op is ever part of a graph.
#include "tensorflow/core/common_runtime/function_body.h"
#include "tensorflow/core/common_runtime/function_def_utils.h"
#include "tensorflow/core/common_runtime/single_threaded_executor.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/function.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/platform/denormal.h"
#include "tensorflow/core/public/version.h"

namespace tfbs::tf_ops {
namespace {

namespace tf = tensorflow;

// A function that calls no other, with the tensors that it captured. Threads may share it.
class InlineFunction final : public tf::ResourceBase {
 public:
  std::string DebugString() const override { return "InlineFunction"; }

  absl::Status Init(tf::Device* device, const tf::FunctionDef& definition,
                    const tf::OpInputList& captured) {
    const tf::FunctionLibraryDefinition library(tf::OpRegistry::Global());
    std::unique_ptr<tf::FunctionBody> body;
    TF_RETURN_IF_ERROR(tf::FunctionDefToBodyHelper(definition, {}, &library, &body));
    argument_types_ = body->arg_types;
    result_types_ = body->ret_types;
    captured_.assign(captured.begin(), captured.end());
    tf::LocalExecutorParams parameters;
    parameters.device = device;
    parameters.create_kernel = [device](const auto& node, tf::OpKernel** kernel) {
      return tf::CreateNonCachedKernel(device, nullptr, node, TF_GRAPH_DEF_VERSION, kernel);
    };
    parameters.delete_kernel = tf::DeleteNonCachedKernel;
    tf::Executor* executor = nullptr;
    TF_RETURN_IF_ERROR(tf::NewSingleThreadedExecutor(parameters, *body->graph, &executor));
    executor_.reset(executor);
    return absl::OkStatus();
  }

  absl::Status Call(const tf::OpInputList& given, std::vector<tf::Tensor>& results) const {
    std::vector<tf::Tensor> arguments(given.begin(), given.end());
    arguments.insert(arguments.end(), captured_.begin(), captured_.end());
    tf::FunctionCallFrame frame(argument_types_, result_types_);
    TF_RETURN_IF_ERROR(frame.SetArgs(arguments));
    tf::Executor::Args run;
    run.call_frame = &frame;
    run.runner = [](const std::function<void()>& work) { work(); };
    const tf::port::ScopedFlushDenormal as_on_other_threads;
    TF_RETURN_IF_ERROR(executor_->Run(run));
    return frame.ConsumeRetvals(&results, /*allow_dead_tensors=*/false);
  }

 private:
  tf::DataTypeVector argument_types_, result_types_;
  std::vector<tf::Tensor> captured_;
  std::unique_ptr<tf::Executor> executor_;
};

class MakeInlineFunction final : public tf::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(tf::OpKernelContext* context) override {
    const tf::Tensor& bytes = context->input(0);
    tf::FunctionDef definition;
    OP_REQUIRES(context,
                bytes.dims() == 0 && definition.ParseFromString(bytes.scalar<tf::tstring>()()),
                absl::InvalidArgumentError("definition must be a serialized FunctionDef"));
    tf::OpInputList captured;
    OP_REQUIRES_OK(context, context->input_list("captured", &captured));
    auto* const function = new InlineFunction;
    const auto handle =
        tf::ResourceHandle::MakeRefCountingHandle(function, context->device()->name());
    OP_REQUIRES_OK(
        context, function->Init(static_cast<tf::Device*>(context->device()), definition, captured));
    tf::Tensor* output = nullptr;
    OP_REQUIRES_OK(context, context->allocate_output(0, {}, &output));
    output->scalar<tf::ResourceHandle>()() = handle;
  }
};

class CallInline final : public tf::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(tf::OpKernelContext* context) override {
    tf::ResourceHandle handle;
    tf::core::RefCountPtr<InlineFunction> function;
    OP_REQUIRES_OK(context, tf::HandleFromInput(context, "function", &handle));
    OP_REQUIRES_OK(context, tf::LookupResource(context, handle, &function));
    tf::OpInputList arguments;
    OP_REQUIRES_OK(context, context->input_list("arguments", &arguments));
    std::vector<tf::Tensor> results;
    OP_REQUIRES_OK(context, function->Call(arguments, results));
    bool fits = static_cast<int>(results.size()) == num_outputs();
    for (int i = 0; fits && i < num_outputs(); ++i) fits = results[i].dtype() == output_type(i);
    OP_REQUIRES(context, fits, absl::InvalidArgumentError("Tout must be the results' dtypes"));
    for (int i = 0; i < num_outputs(); ++i) context->set_output(i, std::move(results[i]));
  }
};

REGISTER_OP("TfBlocksparseMakeInlineFunction")
    .Input("definition: string")
    .Input("captured: Tcaptured")
    .Output("function: resource")
    .Attr("Tcaptured: list(type) >= 0")
    .SetShapeFn(tf::shape_inference::ScalarShape);

REGISTER_OP("TfBlocksparseCallInline")
    .Input("function: resource")
    .Input("arguments: Tin")
    .Output("results: Tout")
    .Attr("Tin: list(type) >= 0")
    .Attr("Tout: list(type) >= 0")
    .SetShapeFn(tf::shape_inference::UnknownShape);

REGISTER_KERNEL_BUILDER(Name("TfBlocksparseMakeInlineFunction").Device(tf::DEVICE_CPU),
                        MakeInlineFunction);
REGISTER_KERNEL_BUILDER(Name("TfBlocksparseCallInline").Device(tf::DEVICE_CPU), CallInline);

}  // namespace
}  // namespace tfbs::tf_ops
