// Modules and launches. A function is the emulator's kernel of that name; the image is not read.
#include <cstdint>

#include "tests/emulator/driver/state.h"
#include "tests/emulator/simt/machine.h"

namespace stand_in {
namespace {

struct Module {
  Context* context;
};

struct Function {
  Context* context;
  const simt::Kernel* kernel;  // null for one of TensorFlow's
  unsigned max_shared_bytes = 48 * 1024;
};

constexpr int kMaxDynamicSharedBytes = 8;
bool reverse = false;

}  // namespace

STAND_IN_API int StandInReverseOrder(int enable) {
  STAND_IN_ENTER();
  reverse = enable;
  return kSuccess;
}

STAND_IN_API int cuModuleLoadData(Module** module, const void*) {
  STAND_IN_ENTER();
  if (!current_context) return kInvalidContext;
  *module = new Module{current_context};
  return kSuccess;
}

STAND_IN_API int cuModuleGetFunction(Function** function, Module* module, const char* name) {
  STAND_IN_ENTER();
  const simt::Kernel* kernel = simt::Kernel::Find(name);
  if (!kernel && call.from_product) return kNotFound;
  *function = new Function{module->context, kernel};
  return kSuccess;
}

STAND_IN_API int cuFuncSetAttribute(Function* function, int attribute, int value) {
  STAND_IN_ENTER();
  if (attribute != kMaxDynamicSharedBytes) return kSuccess;
  if (value < 0 || value > function->context->max_shared_bytes()) return kInvalidValue;
  function->max_shared_bytes = value;
  return kSuccess;
}

// As on a GPU, a fault inside the kernel is reported by the next synchronisation.
STAND_IN_API int cuLaunchKernel(Function* function, unsigned blocks, unsigned grid_y,
                                unsigned grid_z, unsigned threads, unsigned block_y,
                                unsigned block_z, unsigned shared_bytes, Stream* stream,
                                void** arguments, void**) {
  STAND_IN_ENTER();
  if (!function->kernel) return Count("foreign launches"), kSuccess;
  Context* context = function->context;
  if (context != current_context || (stream && stream->context != context)) return kInvalidHandle;
  if (grid_y != 1 || grid_z != 1 || block_y != 1 || block_z != 1 || blocks < 1 ||
      blocks > INT32_MAX || threads < 1 || threads > simt::kMaxThreads ||
      shared_bytes > function->max_shared_bytes) {
    return kInvalidValue;
  }
  if (int(threads) > function->kernel->max_threads) return kLaunchOutOfResources;
  Count(stream ? "launches on " + std::to_string(uintptr_t(stream)) : "default stream");
  const char* fault = simt::Run(
      {function->kernel, arguments[0], blocks, threads, shared_bytes, context->chip, reverse});
  if (fault) RecordFault(*context, fault);
  return kSuccess;
}

}  // namespace stand_in
