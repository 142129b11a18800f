#include "cuda/driver/table.h"

namespace tfbs::cuda {

Table::~Table() {
  for (const auto& [context, address] : copies_) {
    // There is nobody to tell of a failure, which means that the context is lost with its memory.
    static_cast<void>(WithContext(context->handle(), [address = address]() -> Status {
      TFBS_RETURN_IF_ERROR(CheckResult("cuCtxSynchronize", GetDriver().cuCtxSynchronize()));
      return TFBS_DRIVER_CALL(cuMemFree, address);
    }));
  }
}

Status Table::Get(Context& context, Handle stream, const void*& address) const {
  std::lock_guard<std::mutex> lock(mutex_);
  if (!copies_.count(&context)) {
    void* copy = nullptr;
    TFBS_RETURN_IF_ERROR(TFBS_DRIVER_CALL(cuMemAlloc, &copy, bytes_.size()));
    Status status = TFBS_DRIVER_CALL(cuMemcpyHtoDAsync, copy, bytes_.data(), bytes_.size(), stream);
    if (status.ok()) status = TFBS_DRIVER_CALL(cuStreamSynchronize, stream);
    if (!status.ok()) {
      GetDriver().cuMemFree(copy);  // the first error is the one to report
      return status;
    }
    copies_[&context] = copy;
  }
  address = copies_[&context];
  return {};
}

}  // namespace tfbs::cuda
