// What is kept for each CUDA context: its device's limits, and the modules loaded so far.
#ifndef TFBS_CUDA_DRIVER_CONTEXT_H_
#define TFBS_CUDA_DRIVER_CONTEXT_H_

#include <map>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "cuda/driver/api.h"

namespace tfbs::cuda {

struct Device {
  int capability;  // of the code that runs, which may be older than the chip
  int multiprocessors;
  int max_shared_bytes;  // for one block, after opting in
};

struct DeviceCopy {
  void* address = nullptr;
  std::map<Handle, Handle> last_uses;  // an event for each stream that has read it
};

class Context {
 public:
  // The state of the current context, which is made on first use and never freed.
  static Status Current(Context*& context);

  Handle handle() const { return handle_; }
  const Device& device() const { return device_; }

  // Loads the module if need be. `name` must be static, because its address is the cache's key.
  Status GetFunction(const char* module, const char* name, Handle& function);

  // Neither waits for a caller's stream, which may hold a collective that another GPU's thread has
  // yet to join. An upload has a stream of its own, and a retired copy is freed by a later call.
  Status Upload(const std::vector<char>& bytes, void*& address);
  void Retire(DeviceCopy copy);

 private:
  Status Initialize();
  void Free(void* address) const;
  void FreeUnused();

  Handle handle_ = nullptr;
  Handle own_stream_ = nullptr;
  int chip_ = 0, has_pools_ = 0;
  Device device_{};
  std::mutex mutex_;
  std::vector<DeviceCopy> retired_;
  std::map<std::string, Handle> modules_;
  std::unordered_map<const char*, Handle> functions_;
};

// Runs `Status work()` with this context current, and then restores the thread's own.
template <class Work>
Status WithContext(Handle context, const Work& work) {
  Handle previous = nullptr;
  TFBS_RETURN_IF_ERROR(TFBS_DRIVER_CALL(cuCtxGetCurrent, &previous));
  if (previous == context) return work();
  TFBS_RETURN_IF_ERROR(TFBS_DRIVER_CALL(cuCtxSetCurrent, context));
  const Status status = work();
  const Status restored = TFBS_DRIVER_CALL(cuCtxSetCurrent, previous);
  return status.ok() ? restored : status;
}

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_DRIVER_CONTEXT_H_
