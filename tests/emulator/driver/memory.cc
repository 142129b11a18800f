// Every allocation is poisoned. The interpreter checks a kernel's accesses against its exact
// bounds. Unreadable pages keep allocations apart, and catch overruns by copies and host code.
#include <cstring>
#include <map>
#include <memory>

#include "tests/emulator/driver/guarded_memory.h"
#include "tests/emulator/driver/state.h"

namespace stand_in {
namespace {

auto& allocations = *new std::map<void*, std::unique_ptr<GuardedMemory>>;
auto& sizes = *new std::map<uintptr_t, size_t>;  // of what kernels may use, by address

void OpenToKernels(void* address, size_t size) {
  const uintptr_t begin = reinterpret_cast<uintptr_t>(address);
  // Any range that starts in this one was adopted earlier, and its owner has freed it.
  sizes.erase(sizes.lower_bound(begin), sizes.lower_bound(begin + size));
  sizes[begin] = size;
}

int Allocate(void** address, size_t size) {
  if (!current_context) return kInvalidContext;
  if (size == 0) return kInvalidValue;
  auto memory = std::make_unique<GuardedMemory>(size, 256);
  memory->Poison();
  *address = memory->data();
  allocations[*address] = std::move(memory);
  OpenToKernels(*address, size);
  return kSuccess;
}

int Free(void* address) {
  const auto entry = allocations.extract(address);
  if (!entry) return kInvalidValue;
  sizes.erase(reinterpret_cast<uintptr_t>(address));
  if (!entry.mapped()->MarginsHoldPoison()) {
    RecordFault(Devices().front(), "a write outside an allocation");
  }
  return kSuccess;
}

}  // namespace

ptx::Allocation FindAllocation(uintptr_t address) {
  auto found = sizes.upper_bound(address);
  if (found == sizes.begin()) return {};
  --found;
  return {found->first, found->second};
}

// Lets kernels use memory that the caller allocated on the host.
STAND_IN_API int StandInAdopt(void* address, size_t size) {
  STAND_IN_ENTER();
  OpenToKernels(address, size);
  return kSuccess;
}

#define STAND_IN_ALLOCATES(allocate, free)                 \
  STAND_IN_API int allocate(void** address, size_t size) { \
    STAND_IN_ENTER();                                      \
    return Allocate(address, size);                        \
  }                                                        \
  STAND_IN_API int free(void* address) {                   \
    STAND_IN_ENTER();                                      \
    return Free(address);                                  \
  }
STAND_IN_ALLOCATES(cuMemAlloc_v2, cuMemFree_v2)
STAND_IN_ALLOCATES(cuMemAllocAsync, cuMemFreeAsync)

#define STAND_IN_COPIES(function)                                       \
  STAND_IN_API int function(void* to, const void* from, size_t bytes) { \
    STAND_IN_ENTER();                                                   \
    std::memmove(to, from, bytes);                                      \
    return kSuccess;                                                    \
  }
STAND_IN_COPIES(cuMemcpyHtoD_v2)
STAND_IN_COPIES(cuMemcpyDtoH_v2)
STAND_IN_COPIES(cuMemcpyHtoDAsync_v2)
STAND_IN_COPIES(cuMemcpyDtoHAsync_v2)
STAND_IN_COPIES(cuMemcpyDtoDAsync_v2)

STAND_IN_API int cuMemsetD8Async(void* address, unsigned char value, size_t count, Stream* stream) {
  STAND_IN_ENTER();
  if (call.from_product && !stream) Count("default stream");
  std::memset(address, value, count);
  return kSuccess;
}

STAND_IN_API int cuMemsetD32Async(unsigned* address, unsigned value, size_t count) {
  std::fill_n(address, count, value);
  return kSuccess;
}

}  // namespace stand_in
