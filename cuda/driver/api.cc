#include "cuda/driver/api.h"

#include <dlfcn.h>

namespace tfbs::cuda {
namespace {

constexpr int kOutOfMemory = 2;

Status Open(Driver& driver) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) return Internal("the NVIDIA driver could not be opened: ", dlerror());
#define TFBS_LOAD(function, suffix, ...)                                                      \
  driver.function = reinterpret_cast<int (*)(__VA_ARGS__)>(dlsym(library, #function suffix)); \
  if (!driver.function) {                                                                     \
    return Internal("the NVIDIA driver has no " #function "; one for CUDA 12 is needed");     \
  }
  TFBS_DRIVER_FUNCTIONS(TFBS_LOAD)
#undef TFBS_LOAD
  return {};
}

}  // namespace

const Driver& GetDriver() {
  static const Driver* driver = [] {
    auto* opened = new Driver;
    opened->status = Open(*opened);
    return opened;
  }();
  return *driver;
}

Status CheckResult(const char* function, int result) {
  if (result == 0) return {};
  const char* name = nullptr;
  const char* text = nullptr;
  const bool known = GetDriver().cuGetErrorName(result, &name) == 0 &&
                     GetDriver().cuGetErrorString(result, &text) == 0;
  return {result == kOutOfMemory ? Status::Code::kResourceExhausted : Status::Code::kInternal,
          known ? Concat(function, " failed with ", name, " (", text, ")")
                : Concat(function, " failed with error ", result)};
}

}  // namespace tfbs::cuda
