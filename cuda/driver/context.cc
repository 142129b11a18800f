#include "cuda/driver/context.h"

#include <algorithm>
#include <memory>

#include "cuda/driver/images.h"

namespace tfbs::cuda {

Status Context::Current(Context*& context) {
  static auto* mutex = new std::mutex;
  // By id, because a new context may get the address of a destroyed one.
  static auto* contexts = new std::map<unsigned long long, std::unique_ptr<Context>>;
  Handle handle = nullptr;
  unsigned long long id = 0;
  TFBS_RETURN_IF_ERROR(TFBS_DRIVER_CALL(cuCtxGetCurrent, &handle));
  TFBS_RETURN_IF_ERROR(TFBS_DRIVER_CALL(cuCtxGetId, handle, &id));
  std::lock_guard<std::mutex> lock(*mutex);
  std::unique_ptr<Context>& known = (*contexts)[id];
  if (!known) {
    auto fresh = std::make_unique<Context>();
    fresh->handle_ = handle;
    TFBS_RETURN_IF_ERROR(fresh->Initialize());
    known = std::move(fresh);
  }
  context = known.get();
  return {};
}

Status Context::Initialize() {
  int ordinal = 0, major = 0, minor = 0;
  TFBS_RETURN_IF_ERROR(TFBS_DRIVER_CALL(cuCtxGetDevice, &ordinal));
  for (const auto& [attribute, value] : {std::pair(kCapabilityMajor, &major),
                                         {kCapabilityMinor, &minor},
                                         {kMultiprocessorCount, &device_.multiprocessors},
                                         {kMaxSharedBytesOptIn, &device_.max_shared_bytes},
                                         {kHasMemoryPools, &has_pools_}}) {
    TFBS_RETURN_IF_ERROR(TFBS_DRIVER_CALL(cuDeviceGetAttribute, value, attribute, ordinal));
  }
  chip_ = 10 * major + minor;
  // Every module is built for the same targets.
  const auto& images = EmbeddedImages();
  const Image* image = images.empty() ? nullptr : FindImage(images.front().module, chip_);
  if (!image) {
    return Unimplemented("this build has no GPU code for compute capability ", major, ".", minor,
                         chip_ < 75
                             ? "; the kernels need 7.5 or later, so run the op on the CPU"
                             : Concat("; rebuild with TF_BLOCKSPARSE_CUDA_ARCHS=sm_", chip_));
  }
  device_.capability = image->capability();
  return TFBS_DRIVER_CALL(cuStreamCreate, &own_stream_, kNonBlockingStream);
}

Status Context::Upload(const std::vector<char>& bytes, void*& address) {
  FreeUnused();
  TFBS_RETURN_IF_ERROR(has_pools_
                           ? TFBS_DRIVER_CALL(cuMemAllocAsync, &address, bytes.size(), own_stream_)
                           : TFBS_DRIVER_CALL(cuMemAlloc, &address, bytes.size()));
  Status status =
      TFBS_DRIVER_CALL(cuMemcpyHtoDAsync, address, bytes.data(), bytes.size(), own_stream_);
  if (status.ok()) status = TFBS_DRIVER_CALL(cuStreamSynchronize, own_stream_);
  if (!status.ok()) Free(address);
  return status;
}

void Context::Retire(DeviceCopy copy) {
  std::lock_guard<std::mutex> lock(mutex_);
  retired_.push_back(std::move(copy));
}

// cuMemFree may wait for the whole device, so it serves only those that have no pool. A failure
// means that the context is lost with its memory.
void Context::Free(void* address) const {
  has_pools_ ? GetDriver().cuMemFreeAsync(address, own_stream_) : GetDriver().cuMemFree(address);
}

void Context::FreeUnused() {
  std::vector<DeviceCopy> copies;
  {
    std::lock_guard<std::mutex> lock(mutex_);
    copies.swap(retired_);
  }
  const auto is_pending = [](const auto& use) { return GetDriver().cuEventQuery(use.second) != 0; };
  for (DeviceCopy& copy : copies) {
    if (std::any_of(copy.last_uses.begin(), copy.last_uses.end(), is_pending)) {
      Retire(std::move(copy));
      continue;
    }
    for (const auto& use : copy.last_uses) GetDriver().cuEventDestroy(use.second);
    Free(copy.address);
  }
}

Status Context::GetFunction(const char* module, const char* name, Handle& function) {
  std::lock_guard<std::mutex> lock(mutex_);
  if (const auto found = functions_.find(name); found != functions_.end()) {
    function = found->second;
    return {};
  }
  if (!modules_.count(module)) {
    Handle loaded = nullptr;
    TFBS_RETURN_IF_ERROR(
        TFBS_DRIVER_CALL(cuModuleLoadData, &loaded, FindImage(module, chip_)->begin));
    modules_[module] = loaded;
  }
  TFBS_RETURN_IF_ERROR(TFBS_DRIVER_CALL(cuModuleGetFunction, &function, modules_[module], name));
  // Launches may ask for more than 48 kB. No kernel has static shared memory to subtract.
  TFBS_RETURN_IF_ERROR(TFBS_DRIVER_CALL(cuFuncSetAttribute, function, kMaxDynamicSharedBytes,
                                        device_.max_shared_bytes));
  functions_[name] = function;
  return {};
}

}  // namespace tfbs::cuda
