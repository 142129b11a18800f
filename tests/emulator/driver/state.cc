// Errors, and the controls that tests use.
#include "tests/emulator/driver/state.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <map>

namespace stand_in {
namespace {

struct State {
  std::mutex mutex;
  std::map<std::string, int64_t> counts;
  std::map<std::string, int> planted;
  std::map<const void*, bool> is_product;
  std::map<int, std::string> details;  // by result, in place of its usual text
};

State& Global() {
  static auto* state = new State;  // TensorFlow's threads call in during exit
  return *state;
}

struct Error {
  int result;
  const char *name, *text;
};
constexpr Error kErrors[] = {
    {kSuccess, "CUDA_SUCCESS", "no error"},
    {kInvalidValue, "CUDA_ERROR_INVALID_VALUE", "invalid argument"},
    {kOutOfMemory, "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"},
    {kInvalidDevice, "CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"},
    {kInvalidContext, "CUDA_ERROR_INVALID_CONTEXT", "invalid device context"},
    {kNoBinaryForGpu, "CUDA_ERROR_NO_BINARY_FOR_GPU", "no kernel image for the device"},
    {kInvalidPtx, "CUDA_ERROR_INVALID_PTX", "a PTX JIT compilation failed"},
    {kInvalidHandle, "CUDA_ERROR_INVALID_HANDLE", "invalid resource handle"},
    {kNotFound, "CUDA_ERROR_NOT_FOUND", "named symbol not found"},
    {kLaunchOutOfResources, "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES", "too many resources requested"},
    {kLaunchFailed, "CUDA_ERROR_LAUNCH_FAILED", "unspecified launch failure"},
};

int Describe(int result, const char* Error::* field, const char** answer) {
  for (const Error& error : kErrors) {
    if (error.result != result) continue;
    *answer = error.*field;
    return kSuccess;
  }
  return kInvalidValue;
}

}  // namespace

std::vector<Context>& Devices() {
  static auto* devices = new std::vector<Context>{{0, 90}, {1, 90}, {2, 86}, {3, 75}, {4, 70}};
  return *devices;
}

void Count(const std::string& name) { ++Global().counts[name]; }

void RecordFault(Context& context, const std::string& text) {
  std::fprintf(stderr, "emulator: %s\n", text.c_str());
  Count("faults");
  if (!context.faulted) Global().details[kLaunchFailed] = text;
  context.faulted = true;
}

int RefusePtx(const std::string& text) {
  Global().details[kInvalidPtx] = text;
  return kInvalidPtx;
}

Call::Call(const char* function, const void* caller) : lock_(Global().mutex) {
  const auto [known, is_new] = Global().is_product.try_emplace(caller);
  if (Dl_info info; is_new && dladdr(caller, &info)) {
    known->second = std::strstr(info.dli_fname, "libtf_blocksparse");
  }
  from_product = known->second;
  if (!from_product) return;
  const std::string name(function, std::strcspn(function, "_"));
  Count(name);
  planted_result = Global().planted[name];
}

STAND_IN_API int cuGetErrorName(int result, const char** name) {
  return Describe(result, &Error::name, name);
}

STAND_IN_API int cuGetErrorString(int result, const char** text) {
  if (!Global().details.count(result)) return Describe(result, &Error::text, text);
  *text = Global().details[result].c_str();
  return kSuccess;
}

// `name` is a driver function without its version, "faults", "foreign launches", "default stream",
// or "launches on " or "waits for " and a stream's handle in decimal.
STAND_IN_API int StandInCount(const char* name) {
  STAND_IN_ENTER();
  return Global().counts[name];
}

// The product's calls of this function give this result, until it is set to 0 again.
STAND_IN_API int StandInFail(const char* function, int result) {
  STAND_IN_ENTER();
  Global().planted[function] = result;
  return kSuccess;
}

}  // namespace stand_in
