// A stand-in for libcuda.so.1. Device memory is host memory, and all work is done when its call
// returns. Handles and arguments are plain C types, so no CUDA header is needed.
#ifndef TFBS_TESTS_EMULATOR_DRIVER_STATE_H_
#define TFBS_TESTS_EMULATOR_DRIVER_STATE_H_

#include <mutex>
#include <string>
#include <vector>

#include "tests/emulator/ptx/machine.h"

namespace stand_in {

enum Result {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kNoBinaryForGpu = 209,
  kInvalidPtx = 218,
  kInvalidHandle = 400,
  kNotFound = 500,
  kLaunchOutOfResources = 701,
  kLaunchFailed = 719,
};

// A device and its primary context.
struct Context {
  int ordinal, chip;
  bool faulted = false;  // until the next synchronisation reports it

  int max_shared_bytes() const { return 1024 * (chip == 90 ? 227 : chip == 86 ? 99 : 64); }
};

struct Stream {
  Context* context;
};

// Two of one chip for TensorFlow, two older ones, and one that is too old.
std::vector<Context>& Devices();
inline thread_local Context* current_context = nullptr;

// Adds to a number that tests read with StandInCount.
void Count(const std::string& name);
// Keeps the text for cuGetErrorString.
void RecordFault(Context& context, const std::string& text);
// Returns kInvalidPtx, and likewise keeps the text.
int RefusePtx(const std::string& text);

// As ptx::Launch asks for it.
ptx::Allocation FindAllocation(uintptr_t address);

// Holds the driver's one lock. Calls that come from the product are counted by function, and can be
// made to fail; those of TensorFlow and of the tests are not.
class Call {
 public:
  Call(const char* function, const void* caller);

  bool from_product;
  int planted_result = kSuccess;

 private:
  std::lock_guard<std::mutex> lock_;
};

}  // namespace stand_in

#define STAND_IN_API extern "C" __attribute__((visibility("default")))

#define STAND_IN_ENTER()                                              \
  const ::stand_in::Call call(__func__, __builtin_return_address(0)); \
  if (call.planted_result) return call.planted_result

#define STAND_IN_SUCCEEDS(function) \
  STAND_IN_API int function() { return ::stand_in::kSuccess; }

#endif  // TFBS_TESTS_EMULATOR_DRIVER_STATE_H_
