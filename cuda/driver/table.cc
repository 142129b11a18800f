#include "cuda/driver/table.h"

namespace tfbs::cuda {

Table::~Table() {
  for (auto& [context, copy] : copies_) context->Retire(std::move(copy));
}

Status Table::Get(Context& context, const void*& address) const {
  std::unique_lock<std::mutex> lock(mutex_);
  if (!copies_.count(&context)) {
    lock.unlock();  // another GPU's thread must not wait for this one's copy
    DeviceCopy copy;
    TFBS_RETURN_IF_ERROR(context.Upload(bytes_, copy.address));
    lock.lock();
    if (!copies_.try_emplace(&context, copy).second) context.Retire(std::move(copy));
  }
  address = copies_[&context].address;
  return {};
}

Status Table::NoteUse(Context& context, Handle stream) const {
  std::lock_guard<std::mutex> lock(mutex_);
  auto& uses = copies_[&context].last_uses;
  if (!uses.count(stream)) {
    Handle event = nullptr;
    TFBS_RETURN_IF_ERROR(TFBS_DRIVER_CALL(cuEventCreate, &event, kEventWithoutTiming));
    uses[stream] = event;
  }
  return TFBS_DRIVER_CALL(cuEventRecord, uses[stream], stream);
}

}  // namespace tfbs::cuda
