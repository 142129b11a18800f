// What TensorFlow needs beyond the product before it will create a GPU device. This library also
// answers as the CUDA runtime and as NVML. TensorFlow gives its own error for any other function.
#include <cstdio>
#include <cstdlib>

#include "tests/emulator/driver/state.h"

namespace stand_in {
namespace {

constexpr size_t kDeviceBytes = size_t{8} << 30;

}  // namespace

// Answers through its first argument.
#define STAND_IN_GIVES(function, Type, value) \
  STAND_IN_API int function(Type* answer) {   \
    *answer = value;                          \
    return kSuccess;                          \
  }
STAND_IN_GIVES(cuDriverGetVersion, int, 12090)
STAND_IN_GIVES(cuDeviceTotalMem_v2, size_t, kDeviceBytes)
STAND_IN_GIVES(cudaGetDevice, int, current_context ? current_context->ordinal : 0)
STAND_IN_GIVES(cudaGetDeviceCount, int, Devices().size())
STAND_IN_GIVES(cudaRuntimeGetVersion, int, 12090)
STAND_IN_GIVES(cuDeviceCanAccessPeer, int, 0)
STAND_IN_GIVES(cuMemGetAllocationGranularity, size_t, 65536)

STAND_IN_SUCCEEDS(cuDevicePrimaryCtxSetFlags_v2)
STAND_IN_SUCCEEDS(cuEventDestroy_v2)
STAND_IN_SUCCEEDS(cuEventSynchronize)
STAND_IN_SUCCEEDS(cuStreamDestroy_v2)
STAND_IN_SUCCEEDS(cuStreamQuery)
STAND_IN_SUCCEEDS(cuStreamWaitEvent)
STAND_IN_SUCCEEDS(cudaFree)
STAND_IN_SUCCEEDS(cudaGetLastError)
STAND_IN_SUCCEEDS(nvmlInit_v2)
STAND_IN_SUCCEEDS(__cudaRegisterFatBinary)
STAND_IN_SUCCEEDS(__cudaRegisterFatBinaryEnd)
STAND_IN_SUCCEEDS(__cudaRegisterFunction)
STAND_IN_SUCCEEDS(__cudaRegisterVar)
STAND_IN_SUCCEEDS(__cudaUnregisterFatBinary)

STAND_IN_API const char* nvmlErrorString() { return "not in the stand-in"; }

STAND_IN_API int cudaSetDevice(int ordinal) {
  current_context = &Devices().at(ordinal);
  return kSuccess;
}

STAND_IN_API int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  *flags = *active = 0;
  return kSuccess;
}

STAND_IN_API int cuDeviceGetPCIBusId(char* id, int size, int ordinal) {
  std::snprintf(id, size, "0000:%02x:00.0", ordinal);
  return kSuccess;
}

STAND_IN_API int cuMemGetInfo_v2(size_t* free, size_t* total) {
  *free = *total = kDeviceBytes;
  return kSuccess;
}

// Serves XLA's constants if they are empty, as the "image" of a transposed convolution is.
STAND_IN_API int cuModuleGetGlobal_v2(void** address, size_t* size) {
  alignas(256) static char nothing;
  *address = &nothing, *size = 0;
  return kSuccess;
}

STAND_IN_API int cuMemHostAlloc(void** address, size_t size) {
  return posix_memalign(address, 256, size) ? kOutOfMemory : kSuccess;
}

STAND_IN_API int cuMemFreeHost(void* address) {
  std::free(address);
  return kSuccess;
}

STAND_IN_API int cuLaunchHostFunc(Stream*, void (*function)(void*), void* argument) {
  function(argument);
  return kSuccess;
}

// TensorFlow's own kernels cannot run here, and would silently do nothing. Tests assert that there
// are none.
#define STAND_IN_FOREIGN_LAUNCH(function) \
  STAND_IN_API int function() {           \
    STAND_IN_ENTER();                     \
    Count("foreign launches");            \
    return kLaunchFailed;                 \
  }
STAND_IN_FOREIGN_LAUNCH(__cudaPushCallConfiguration)
STAND_IN_FOREIGN_LAUNCH(cudaLaunchKernel)
STAND_IN_FOREIGN_LAUNCH(cuLaunchKernelEx)

}  // namespace stand_in
