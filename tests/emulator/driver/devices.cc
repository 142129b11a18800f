// Devices, contexts and streams.
#include <cstdio>
#include <map>
#include <utility>

#include "tests/emulator/driver/state.h"

namespace stand_in {
namespace {

bool Exists(int ordinal) { return ordinal >= 0 && ordinal < int(Devices().size()); }

int Synchronize(Context* context) {
  if (!context) return kInvalidContext;
  return std::exchange(context->faulted, false) ? kLaunchFailed : kSuccess;
}

}  // namespace

STAND_IN_SUCCEEDS(cuInit)

STAND_IN_API int cuDeviceGetCount(int* count) {
  *count = Devices().size();
  return kSuccess;
}

STAND_IN_API int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return Exists(ordinal) ? kSuccess : kInvalidDevice;
}

STAND_IN_API int cuDeviceGetName(char* name, int size, int) {
  std::snprintf(name, size, "Stand-in GPU");
  return kSuccess;
}

STAND_IN_API int cuDeviceGetAttribute(int* value, int attribute, int ordinal) {
  STAND_IN_ENTER();
  if (!Exists(ordinal)) return kInvalidDevice;
  const Context& device = Devices()[ordinal];
  const std::map<int, int> values = {
      {1, 1024},                               // threads a block
      {2, 1024},                               // block x
      {3, 1024},                               // block y
      {4, 64},                                 // block z
      {5, 0x7FFFFFFF},                         // grid x
      {6, 65535},                              // grid y
      {7, 65535},                              // grid z
      {8, 48 * 1024},                          // shared memory a block
      {10, 32},                                // warp size
      {12, 65536},                             // registers a block
      {13, 1000000},                           // clock, kHz
      {16, 3},                                 // multiprocessors: few, so that loops over work wrap
      {36, 1000000},                           // memory clock, kHz
      {37, 1024},                              // memory bus, bits
      {38, 1 << 20},                           // L2
      {39, 2048},                              // threads a multiprocessor
      {75, device.chip / 10},                  // major
      {76, device.chip % 10},                  // minor
      {81, device.max_shared_bytes() + 1024},  // shared memory a multiprocessor
      {82, 65536},                             // registers a multiprocessor
      {97, device.max_shared_bytes()},         // shared memory a block, after opting in
      {102, 1},                                // virtual memory management
      {115, device.chip >= 80},                // memory pools
  };
  *value = values.count(attribute) ? values.at(attribute) : 0;
  return kSuccess;
}

STAND_IN_API int cuDevicePrimaryCtxRetain(Context** context, int ordinal) {
  if (!Exists(ordinal)) return kInvalidDevice;
  *context = &Devices()[ordinal];
  return kSuccess;
}

STAND_IN_API int cuCtxGetCurrent(Context** context) {
  STAND_IN_ENTER();
  *context = current_context;
  return kSuccess;
}

STAND_IN_API int cuCtxSetCurrent(Context* context) {
  STAND_IN_ENTER();
  current_context = context;
  return kSuccess;
}

STAND_IN_API int cuCtxGetId(Context* context, unsigned long long* id) {
  STAND_IN_ENTER();
  if (!context) return kInvalidContext;
  *id = context->ordinal + 1;
  return kSuccess;
}

STAND_IN_API int cuCtxGetDevice(int* ordinal) {
  STAND_IN_ENTER();
  if (!current_context) return kInvalidContext;
  *ordinal = current_context->ordinal;
  return kSuccess;
}

STAND_IN_API int cuCtxSynchronize() {
  STAND_IN_ENTER();
  return Synchronize(current_context);
}

STAND_IN_API int cuStreamCreate(Stream** stream) {
  STAND_IN_ENTER();
  if (!current_context) return kInvalidContext;
  *stream = new Stream{current_context};
  return kSuccess;
}

STAND_IN_API int cuStreamGetCtx(Stream* stream, Context** context) {
  STAND_IN_ENTER();
  *context = stream ? stream->context : current_context;
  return *context ? kSuccess : kInvalidContext;
}

STAND_IN_API int cuStreamSynchronize(Stream* stream) {
  STAND_IN_ENTER();
  if (call.from_product) Count("waits for " + std::to_string(uintptr_t(stream)));
  return Synchronize(stream ? stream->context : current_context);
}

// Work is done at once, so an event is too, unless a test makes its query fail.
STAND_IN_API int cuEventCreate(void** event) {
  STAND_IN_ENTER();
  *event = &Devices();
  return kSuccess;
}

STAND_IN_API int cuEventRecord() {
  STAND_IN_ENTER();
  return kSuccess;
}

STAND_IN_API int cuEventQuery() {
  STAND_IN_ENTER();
  return kSuccess;
}

}  // namespace stand_in
