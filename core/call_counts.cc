// The counters of call_counts.h: one for each op and back end.
#include "core/call_counts.h"

namespace tfbs {

std::atomic<int64_t>& CallCount(Backend backend, const OpSchema& schema) {
  static auto* counts = new std::atomic<int64_t>[2 * OpSchemas().size()]();
  return counts[2 * (&schema - OpSchemas().data()) + static_cast<int>(backend)];
}

}  // namespace tfbs
