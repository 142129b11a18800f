// XLA's DynamicUpdateSlice, in place where nothing else holds the operand. TensorFlow's own
// updates either copy it, or do not compile at a position that is known only at run time.
#include "tf_ops/update_slice.h"

#include <algorithm>
#include <cstring>

#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tfbs::tf_ops {
namespace {

namespace tf = tensorflow;

class UpdateSlice final : public tf::OpKernel {
 public:
  using OpKernel::OpKernel;

  bool IsExpensive() override { return false; }  // so that it runs on the thread of the op before

  void Compute(tf::OpKernelContext* context) override {
    const tf::Tensor &x = context->input(0), &update = context->input(1),
                     &start = context->input(2);
    const int rank = x.dims();
    bool fits = update.dims() == rank && start.dims() == 1 && start.NumElements() == rank;
    for (int axis = 0; fits && axis < rank; ++axis)
      fits = update.dim_size(axis) <= x.dim_size(axis);
    OP_REQUIRES(context, fits,
                absl::InvalidArgumentError(absl::StrCat(
                    "An update of shape ", update.shape().DebugString(), " at a start of shape ",
                    start.shape().DebugString(), " does not fit in ", x.shape().DebugString())));
    tf::Tensor* y;
    int forwarded;
    OP_REQUIRES_OK(context,
                   context->forward_input_or_allocate_output({0}, 0, x.shape(), &y, &forwarded));
    if (forwarded < 0 && x.NumElements()) std::memcpy(y->data(), x.data(), x.TotalBytes());
    if (update.NumElements() == 0) return;

    // A run is the update's last axes, as far as they are contiguous in x.
    const int64_t size = tf::DataTypeSize(x.dtype());
    int outer = rank;
    int64_t run = 1;
    while (outer > 0 && (outer == rank || update.dim_size(outer) == x.dim_size(outer))) {
      run *= update.dim_size(--outer);
    }
    for (int64_t from = 0; from < update.NumElements(); from += run) {
      int64_t to = 0, stride = 1, rest = from;
      for (int axis = rank - 1; axis >= 0; --axis) {
        const int64_t part = update.dim_size(axis), whole = x.dim_size(axis);
        to += (std::clamp<int64_t>(start.vec<int32_t>()(axis), 0, whole - part) + rest % part) *
              stride;
        stride *= whole;
        rest /= part;
      }
      std::memcpy(static_cast<char*>(y->data()) + to * size,
                  static_cast<const char*>(update.data()) + from * size, run * size);
    }
  }
};

REGISTER_OP(kUpdateSlice)
    .Input("x: T")
    .Input("update: T")
    .Input("start: int32")
    .Output("y: T")
    .Attr("T: {numbertype, bool}")
    .SetShapeFn(tf::shape_inference::UnchangedShape);

REGISTER_KERNEL_BUILDER(Name(kUpdateSlice).Device(tf::DEVICE_CPU), UpdateSlice);

}  // namespace
}  // namespace tfbs::tf_ops
