// Lowers an op to the custom call. Its headers are slow to compile, so no other file has them.
#include <algorithm>

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"
#include "tensorflow/core/platform/cpu_info.h"
#include "tf_ops/custom_call.h"
#include "tf_ops/register_kernel.h"
#include "tf_ops/update_slice.h"
#include "xla/hlo/builder/xla_builder.h"
#include "xla/literal_util.h"
#include "xla/shape_util.h"

namespace tfbs::tf_ops {
namespace {

constexpr char kCpuDevice[] = "XLA_CPU_JIT";
constexpr char kGpuDevice[] = "XLA_GPU_JIT";

xla::Shape RowMajor(xla::PrimitiveType type, absl::Span<const int64_t> sizes) {
  return xla::ShapeUtil::MakeShapeWithDescendingLayout(type, sizes);
}

// The array at the bound of a dynamic axis, with zeros from `size` on. The padding would otherwise
// hold anything, and reach the sums over rows.
xla::XlaOp PadWithZeros(xla::XlaOp array, const xla::Shape& shape, int axis, xla::XlaOp size) {
  xla::XlaBuilder* builder = array.builder();
  const xla::XlaOp index = xla::Iota(builder, RowMajor(xla::S32, shape.dimensions()), axis);
  const xla::XlaOp zero =
      xla::ConstantLiteral(builder, xla::LiteralUtil::Zero(shape.element_type()));
  return xla::Select(xla::Lt(index, size), array, xla::Broadcast(zero, shape.dimensions()));
}

class XlaKernel final : public tf::XlaOpKernel {
 public:
  explicit XlaKernel(tf::OpKernelConstruction* context)
      : XlaOpKernel(context), on_gpu_(context->device_type().type_string() == kGpuDevice) {
    OP_REQUIRES_OK(context, node_.Init(context->def()));
  }

  void Compile(tf::XlaOpKernelContext* context) override {
    OP_REQUIRES_OK(context, Lower(*context));
  }

 private:
  // A custom call takes no dynamic sizes, such as those after tf.boolean_mask. So the op runs on
  // `bounded` shapes, and `dynamic`, in which those sizes are unknown, tells where to put them
  // back.
  struct Operands {
    std::vector<xla::XlaOp> arrays;
    std::vector<xla::Shape> shapes;
    Tensors bounded, dynamic;
    UnknownSizes<xla::XlaOp> sizes;
  };

  absl::Status AddOperand(tf::XlaOpKernelContext& context, int index, Operands& operands) const {
    const absl::StatusOr<xla::Shape> shape = context.InputXlaShape(index);
    TF_RETURN_IF_ERROR(shape.status());
    const int slot = node_.input_slots()[index];
    Shape& dynamic = operands.dynamic[slot].shape;
    dynamic.assign(shape->dimensions().begin(), shape->dimensions().end());
    operands.bounded[slot].shape = dynamic;
    operands.shapes.push_back(RowMajor(shape->element_type(), dynamic));
    const int rank = dynamic.size();
    xla::XlaOp array = context.Input(index);
    for (int axis = 0; axis < rank; ++axis) {
      if (!shape->is_dynamic_dimension(axis)) continue;
      dynamic[axis] = operands.sizes.Add(xla::GetDimensionSize(context.Input(index), axis));
      array = xla::RemoveDynamicDimension(array, axis);
    }
    for (int axis = 0; axis < rank; ++axis) {
      if (dynamic[axis] >= 0) continue;
      array = PadWithZeros(array, *shape, axis, operands.sizes.Find(dynamic[axis]));
    }
    operands.arrays.push_back(array);
    return absl::OkStatus();
  }

  // The operand that lets the op leave out padded rows. A GPU would have to be waited for.
  void AddTrueRows(xla::XlaBuilder* builder, Operands& operands) const {
    std::vector<xla::XlaOp> rows;
    bool is_padded = false;
    for (int slot : node_.input_slots()) {
      const Shape& shape = operands.dynamic[slot].shape;
      const size_t axis = RowAxis(operands.bounded[slot].shape);
      const int64_t size = axis < shape.size() ? shape[axis] : 1;
      if (size > INT32_MAX) return;
      is_padded |= size < 0;
      rows.push_back(xla::Reshape(
          size < 0 ? operands.sizes.Find(size) : xla::ConstantR0<int32_t>(builder, size), {1}));
    }
    if (on_gpu_ || !is_padded) return;
    operands.arrays.push_back(xla::ConcatInDim(builder, rows, 0));
    operands.shapes.push_back(RowMajor(xla::S32, {static_cast<int64_t>(rows.size())}));
  }

  Status CheckPadding(const Tensors& inputs) const {
    const OpSchema& schema = node_.op().schema();
    for (int slot : node_.input_slots()) {
      for (int axis = 0; axis < inputs[slot].rank(); ++axis) {
        if (inputs[slot].shape[axis] >= 0 || node_.op().MayPad(inputs, slot, axis)) continue;
        return InvalidArgument("under XLA, axis ", axis, " of ", schema.inputs[slot].name,
                               " must have a size that does not depend on the data, got shape ",
                               ToString(inputs[slot].shape))
            .In(schema.label);
      }
    }
    return {};
  }

  absl::Status Lower(tf::XlaOpKernelContext& context) const {
    Operands operands;
    operands.bounded = operands.dynamic = node_.blank_inputs();
    for (int i = 0; i < context.num_inputs(); ++i) {
      TF_RETURN_IF_ERROR(AddOperand(context, i, operands));
    }
    Tensors bounded, dynamic;
    TF_RETURN_IF_ERROR(node_.Infer(operands.dynamic, dynamic));
    TF_RETURN_IF_ERROR(ToTensorFlow(CheckPadding(operands.dynamic)));
    TF_RETURN_IF_ERROR(node_.Infer(operands.bounded, bounded));

    AddTrueRows(context.builder(), operands);

    const int threads = tf::port::MaxParallelism();
    const int64_t workspace =
        on_gpu_ ? cuda::WorkspaceBytes(node_.op(), operands.bounded, bounded)
                : cpu::WorkspaceBytes(node_.op(), operands.bounded, bounded, threads);
    std::vector<xla::Shape> results;
    for (int i = 0; i < context.num_outputs(); ++i) {
      results.push_back(
          RowMajor(context.output_xla_type(i), bounded[node_.output_slots()[i]].shape));
    }
    results.push_back(RowMajor(xla::S8, {std::max<int64_t>(workspace, 1)}));

    // No aliases are declared: XLA would copy every such input that is still needed.
    const xla::XlaOp call = xla::CustomCallWithLayout(
        context.builder(), kCustomCallTarget, operands.arrays,
        xla::ShapeUtil::MakeTupleShape(results), operands.shapes, CustomCallConfig(def(), threads),
        /*has_side_effect=*/false, /*output_operand_aliasing=*/{}, /*literal=*/nullptr,
        xla::SCHEDULE_NONE, xla::API_VERSION_TYPED_FFI);
    for (int i = 0; i < context.num_outputs(); ++i) {
      xla::XlaOp result = xla::GetTupleElement(call, i);
      const Shape& shape = dynamic[node_.output_slots()[i]].shape;
      for (size_t axis = 0; axis < shape.size(); ++axis) {
        if (shape[axis] >= 0) continue;
        if (shape[axis] == kUnknownSize) {
          return absl::InternalError("an op that allows padding must pass that size on unchanged");
        }
        result = xla::SetDimensionSize(result, operands.sizes.Find(shape[axis]), axis);
      }
      context.SetOutput(i, result);
    }
    return absl::OkStatus();
  }

  const bool on_gpu_;
  Node node_;
};

class XlaUpdateSlice final : public tf::XlaOpKernel {
 public:
  using XlaOpKernel::XlaOpKernel;

  void Compile(tf::XlaOpKernelContext* context) override {
    std::vector<xla::XlaOp> start;
    const auto shape = context->InputXlaShape(0);
    OP_REQUIRES_OK(context, shape.status());
    for (int axis = 0; axis < static_cast<int>(shape->dimensions().size()); ++axis) {
      start.push_back(xla::Reshape(xla::Slice(context->Input(2), {axis}, {axis + 1}, {1}), {}));
    }
    context->SetOutput(0, xla::DynamicUpdateSlice(context->Input(0), context->Input(1), start));
  }
};

// REGISTER_XLA_OP would be ignored if a tf.function had run before this library was loaded.
[[maybe_unused]] const bool kRegistered = [] {
  for (const char* device : {kCpuDevice, kGpuDevice}) {
    RegisterKernel<XlaKernel>(device, "XlaKernel");
    RegisterKernelOf<XlaUpdateSlice>(kUpdateSlice, device, "XlaUpdateSlice");
  }
  return true;
}();

}  // namespace
}  // namespace tfbs::tf_ops
