#include "tf_ops/custom_call.h"

#include <algorithm>

#include "core/plan.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "tensorflow/core/lib/strings/proto_serialization.h"
#include "tensorflow/core/platform/hash.h"
#include "tensorflow/core/platform/tensor_float_32_utils.h"
#include "tf_ops/node.h"
#include "tf_ops/run_on_cpu.h"
#include "xla/ffi/api/ffi.h"

struct CUstream_st;

namespace xla::ffi {
const XLA_FFI_Api* GetXlaFfiApi();  // not declared by the headers before TensorFlow 2.22
}

namespace tfbs::tf_ops {
namespace {

namespace ffi = ::xla::ffi;

ffi::Error ToFfi(const absl::Status& status) {
  return {static_cast<ffi::ErrorCode>(status.code()), std::string(status.message())};
}

// A node in the plan cache, under a digest, so that a step need not parse or hash a layout.
struct CachedNode : Plan {
  size_t bytes() const override { return size; }

  Node node;
  size_t size = 0;
};

class Call {
 public:
  Status Init(std::string_view digest, std::string_view serialized, ffi::RemainingArgs operands,
              ffi::RemainingRets results) {
    const auto decode = [serialized](std::shared_ptr<const Plan>& plan) -> Status {
      auto fresh = std::make_shared<CachedNode>();
      fresh->size = 5 * serialized.size();  // the layout's tables, which the node keeps alive
      plan = fresh;
      tf::NodeDef definition;
      if (definition.ParseFromString(std::string(serialized)) &&
          fresh->node.Init(definition).ok()) {
        return {};
      }
      return Internal("this program was compiled by another release of tf-blocksparse");
    };
    TFBS_RETURN_IF_ERROR(LookUpPlan(typeid(CachedNode), digest, decode, cached_));
    inputs = node().blank_inputs();
    outputs = node().blank_outputs();
    const size_t count = node().input_slots().size();
    for (size_t i = 0; i < count; ++i) {
      Place(*operands.get<ffi::AnyBuffer>(i), inputs[node().input_slots()[i]]);
    }
    const size_t last = results.size() - 1;
    for (size_t i = 0; i < last; ++i) {
      Place(**results.get<ffi::AnyBuffer>(i), outputs[node().output_slots()[i]]);
    }
    const ffi::AnyBuffer scratch = **results.get<ffi::AnyBuffer>(last);
    workspace = scratch.untyped_data(), workspace_bytes_ = scratch.size_bytes();
    if (operands.size() > count) {
      true_rows_ = static_cast<const int32_t*>(operands.get<ffi::AnyBuffer>(count)->untyped_data());
    }
    return {};
  }

  // Leaves out the padded rows, if the smaller problem fits the buffers. The padding is zeros, so
  // the results are right either way.
  void SkipPadding(int threads) {
    if (!true_rows_) return;
    Tensors cut_inputs = inputs, cut_outputs;
    for (size_t i = 0; i < node().input_slots().size(); ++i) {
      Shape& shape = cut_inputs[node().input_slots()[i]].shape;
      const size_t axis = RowAxis(shape);
      if (axis < shape.size()) shape[axis] = std::clamp<int64_t>(true_rows_[i], 0, shape[axis]);
    }
    if (!node().Infer(cut_inputs, cut_outputs).ok()) return;
    for (int slot : node().output_slots()) {
      if (!IsFirstRows(cut_outputs[slot].shape, outputs[slot].shape)) return;
      cut_outputs[slot].data = outputs[slot].data;
    }
    if (cpu::WorkspaceBytes(node().op(), cut_inputs, cut_outputs, threads) > workspace_bytes_)
      return;
    inputs = cut_inputs, outputs = cut_outputs;
  }

  const Node& node() const { return static_cast<const CachedNode&>(*cached_).node; }

  Tensors inputs, outputs;
  void* workspace = nullptr;

 private:
  static void Place(const ffi::AnyBuffer& buffer, Tensor& tensor) {
    tensor.shape.assign(buffer.dimensions().begin(), buffer.dimensions().end());
    tensor.data = buffer.untyped_data();
  }

  static bool IsFirstRows(const Shape& part, Shape whole) {
    const size_t axis = RowAxis(whole);
    if (axis < whole.size()) whole[axis] = std::min(whole[axis], part[axis]);
    return part == whole;
  }

  std::shared_ptr<const Plan> cached_;
  const int32_t* true_rows_ = nullptr;
  int64_t workspace_bytes_ = 0;
};

// This may run on a thread of `pool`. It cannot deadlock, because cpu::Run never waits for work
// that has not started.
Status RunOn(ffi::ThreadPool& pool, Call& call, int64_t threads) {
  call.SkipPadding(threads);
  const int count = std::clamp<int64_t>(pool.num_threads(), 1, threads);
  return RunOnCpu(call.node().op(), call.inputs, call.outputs, call.workspace,
                  {count, [&pool](std::function<void()> work) { pool.Schedule(std::move(work)); }});
}

Status RunOn(CUstream_st* stream, const Call& call, int64_t /*threads*/) {
  return cuda::Run(call.node().op(), call.inputs, call.outputs, call.workspace,
                   {stream, tf::tensor_float_32_execution_enabled()});
}

template <class Context>
XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame) {
  using Executor = typename ffi::CtxDecoding<Context>::Type;
  const auto run = [](Executor executor, std::string_view digest, std::string_view node,
                      int64_t threads, ffi::RemainingArgs operands, ffi::RemainingRets results) {
    Call call;
    const Status status = call.Init(digest, node, operands, results);
    return ToFfi(ToTensorFlow(status.ok() ? RunOn(executor, call, threads) : status));
  };
  static auto* handler = ffi::Ffi::Bind()
                             .Ctx<Context>()
                             .template Attr<std::string_view>("digest")
                             .template Attr<std::string_view>("node")
                             .template Attr<int64_t>("threads")
                             .RemainingArgs()
                             .RemainingRets()
                             .To(run)
                             .release();
  return handler->Call(frame);
}

XLA_FFI_REGISTER_HANDLER(ffi::GetXlaFfiApi(), kCustomCallTarget, "Host", Handle<ffi::ThreadPool>);
// Not marked as compatible with command buffers: a first call loads modules and tables.
XLA_FFI_REGISTER_HANDLER(ffi::GetXlaFfiApi(), kCustomCallTarget, "CUDA",
                         Handle<ffi::PlatformStream<CUstream_st*>>);

// Any bytes as an MLIR string.
std::string Quote(std::string_view bytes) {
  constexpr char kDigits[] = "0123456789ABCDEF";
  std::string text = "\"";
  for (uint8_t byte : bytes) text += {'\\', kDigits[byte >> 4], kDigits[byte & 15]};
  return text + "\"";
}

}  // namespace

int RowAxis(const Shape& shape) {
  return std::find_if(shape.begin(), shape.end(), [](int64_t size) { return size != 1; }) -
         shape.begin();
}

std::string CustomCallConfig(const tf::NodeDef& definition, int threads) {
  // Without the node's name and annotations, equal calls share an entry of the cache.
  tf::NodeDef bare;
  bare.set_op(definition.op());
  for (const auto& [name, value] : definition.attr()) {
    if (name[0] != '_') (*bare.mutable_attr())[name] = value;
  }
  std::string node;
  tf::SerializeToStringDeterministic(bare, &node);
  const auto hash = [&](uint64_t seed) { return tf::Hash64(node.data(), node.size(), seed); };
  return Concat("{digest = \"", hash(1), "-", hash(2), "\", node = ", Quote(node),
                ", threads = ", threads, " : i64}");
}

}  // namespace tfbs::tf_ops
