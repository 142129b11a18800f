// The part of the CUDA driver API that is used. libcuda is opened at run time, so the library
// builds without CUDA's headers and loads without a driver.
#ifndef TFBS_CUDA_DRIVER_API_H_
#define TFBS_CUDA_DRIVER_API_H_

#include <cstddef>
#include <cstdint>

#include "core/status.h"

namespace tfbs::cuda {

using Handle = void*;  // a CUcontext, CUmodule, CUfunction, CUstream or CUevent

enum DeviceAttribute {
  kMultiprocessorCount = 16,
  kCapabilityMajor = 75,
  kCapabilityMinor = 76,
  kMaxSharedBytesOptIn = 97,
  kHasMemoryPools = 115,
};
enum Flag { kNonBlockingStream = 1, kEventWithoutTiming = 2 };
enum FunctionAttribute { kMaxDynamicSharedBytes = 8 };

// X(function, the suffix of its symbol, parameters)
#define TFBS_DRIVER_FUNCTIONS(X)                                                            \
  X(cuGetErrorName, "", int, const char**)                                                  \
  X(cuGetErrorString, "", int, const char**)                                                \
  X(cuStreamGetCtx, "", Handle, Handle*)                                                    \
  X(cuStreamSynchronize, "", Handle)                                                        \
  X(cuCtxGetCurrent, "", Handle*)                                                           \
  X(cuCtxSetCurrent, "", Handle)                                                            \
  X(cuCtxGetId, "", Handle, unsigned long long*)                                            \
  X(cuCtxGetDevice, "", int*)                                                               \
  X(cuStreamCreate, "", Handle*, unsigned)                                                  \
  X(cuEventCreate, "", Handle*, unsigned)                                                   \
  X(cuEventRecord, "", Handle, Handle)                                                      \
  X(cuEventQuery, "", Handle)                                                               \
  X(cuEventDestroy, "_v2", Handle)                                                          \
  X(cuMemAllocAsync, "", void**, size_t, Handle)                                            \
  X(cuMemFreeAsync, "", void*, Handle)                                                      \
  X(cuDeviceGetAttribute, "", int*, int, int)                                               \
  X(cuModuleLoadData, "", Handle*, const void*)                                             \
  X(cuModuleGetFunction, "", Handle*, Handle, const char*)                                  \
  X(cuFuncSetAttribute, "", Handle, int, int)                                               \
  X(cuMemAlloc, "_v2", void**, size_t)                                                      \
  X(cuMemFree, "_v2", void*)                                                                \
  X(cuMemcpyHtoDAsync, "_v2", void*, const void*, size_t, Handle)                           \
  X(cuMemsetD8Async, "", void*, unsigned char, size_t, Handle)                              \
  X(cuLaunchKernel, "", Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, Handle, void**, void**)

struct Driver {
#define TFBS_DECLARE(function, suffix, ...) int (*function)(__VA_ARGS__) = nullptr;
  TFBS_DRIVER_FUNCTIONS(TFBS_DECLARE)
#undef TFBS_DECLARE
  Status status;  // the functions may be called only if this is ok
};

const Driver& GetDriver();

// Turns a CUresult into an error with the driver's name and text for it.
Status CheckResult(const char* function, int result);

}  // namespace tfbs::cuda

#define TFBS_DRIVER_CALL(function, ...) \
  ::tfbs::cuda::CheckResult(#function, ::tfbs::cuda::GetDriver().function(__VA_ARGS__))

#endif  // TFBS_CUDA_DRIVER_API_H_
