// Every kernel that a launcher can name.
#ifndef TFBS_CUDA_LAUNCH_CATALOG_H_
#define TFBS_CUDA_LAUNCH_CATALOG_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <string_view>

namespace tfbs::cuda {

struct Kernel {
  Kernel(const char* module, const char* name, size_t parameter_bytes, int max_threads,
         int min_blocks)
      : module(module),
        name(name),
        parameter_bytes(parameter_bytes),
        max_threads(max_threads),
        min_blocks(min_blocks) {}

  const char* module;
  const char* name;
  size_t parameter_bytes;
  int max_threads, min_blocks;  // its launch bounds
  mutable std::atomic<int64_t> launches{0};
};

const std::deque<Kernel>& Catalog();
const Kernel* FindKernel(std::string_view name);

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_LAUNCH_CATALOG_H_
