#include "cuda/launch/queue.h"

#include <cstdlib>
#include <limits>

#include "cuda/kernels/parameters.h"
#include "cuda/launch/catalog.h"

namespace tfbs::cuda {
namespace {

bool Debugging() {
  static const bool debugging = [] {
    const char* value = std::getenv("TF_BLOCKSPARSE_DEBUG");
    return value && *value && std::string_view(value) != "0";
  }();
  return debugging;
}

}  // namespace

Queue::Queue(Context& context, const Stream& stream)
    : context_(context), stream_(stream), device_(context.device()) {
  const Tuning& tuning = GetTuning();
  if (tuning.multiprocessors) device_.multiprocessors = tuning.multiprocessors;
}

Status Queue::Upload(const Table& table, const void*& address) const {
  TFBS_RETURN_IF_ERROR(table.Get(context_, address));
  tables_.push_back(&table);
  return {};
}

Status Queue::Finish() const {
  for (const Table* table : tables_) TFBS_RETURN_IF_ERROR(table->NoteUse(context_, stream_.handle));
  return {};
}

Status Queue::Launch(const LaunchConfig& config, const void* parameters, size_t bytes) const {
  if (config.blocks == 0) return {};
  const auto launch = [&]() -> Status {
    const Kernel* kernel = FindKernel(config.kernel);
    if (!kernel || kernel->parameter_bytes != bytes || config.threads > kernel->max_threads ||
        !RunsOn(kernel->name, device().capability)) {
      return Internal("the catalog has no such kernel");
    }
    if (config.blocks > std::numeric_limits<int32_t>::max()) {
      return InvalidArgument("the problem is too large for one grid");
    }
    Handle function = nullptr;
    TFBS_RETURN_IF_ERROR(context_.GetFunction(kernel->module, kernel->name, function));
    void* arguments[] = {const_cast<void*>(parameters)};
    TFBS_RETURN_IF_ERROR(TFBS_DRIVER_CALL(cuLaunchKernel, function, config.blocks, 1, 1,
                                          config.threads, 1, 1, config.shared_bytes, stream_.handle,
                                          arguments, nullptr));
    kernel->launches.fetch_add(1, std::memory_order_relaxed);
    return Debugging() ? TFBS_DRIVER_CALL(cuStreamSynchronize, stream_.handle) : Status();
  };
  const Status status = launch();
  if (status.ok()) return status;
  return status.In(Concat("kernel ", config.kernel, " (grid ", config.blocks, ", block ",
                          config.threads, ", shared memory ", config.shared_bytes, " bytes)"));
}

Status Queue::Clear(const Output& array, int64_t elements) const {
  const size_t bytes = elements * SizeOf(array.dtype);
  return bytes ? TFBS_DRIVER_CALL(cuMemsetD8Async, array.data, 0, bytes, stream_.handle) : Status();
}

const char* Suffix(DType dtype) {
  return dtype == DType::kFloat32 ? "f32" : dtype == DType::kFloat16 ? "f16" : "bf16";
}

const char* Arithmetic(DType dtype, const Device& device, bool allow_tf32) {
  if (dtype == DType::kFloat32 && allow_tf32 && device.capability >= 80) return "tf32";
  if (dtype == DType::kBFloat16 && device.capability < 80) return "bf16fma";
  return Suffix(dtype);
}

}  // namespace tfbs::cuda
