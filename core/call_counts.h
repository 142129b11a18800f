// Counts the calls that reached a back end, so that a test can prove that a native kernel ran.
#ifndef TFBS_CORE_CALL_COUNTS_H_
#define TFBS_CORE_CALL_COUNTS_H_

#include <atomic>

#include "core/op.h"

namespace tfbs {

enum class Backend { kCpu, kCuda };

// `schema` is one of OpSchemas().
std::atomic<int64_t>& CallCount(Backend backend, const OpSchema& schema);

}  // namespace tfbs

#endif  // TFBS_CORE_CALL_COUNTS_H_
