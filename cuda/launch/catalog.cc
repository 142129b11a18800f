#include "cuda/launch/catalog.h"

#include <unordered_map>

#include "cuda/kernels/attention.h"
#include "cuda/kernels/columns.h"
#include "cuda/kernels/int8.h"
#include "cuda/kernels/norm.h"
#include "cuda/kernels/product.h"
#include "cuda/kernels/programs.h"
#include "cuda/kernels/windows.h"

namespace tfbs::cuda {

const std::deque<Kernel>& Catalog() {
  static const auto* catalog = [] {
    auto* kernels = new std::deque<Kernel>;
    const char* module = nullptr;
#define TFBS_ADD(name, Parameters, max_threads, min_blocks, ...) \
  kernels->emplace_back(module, #name, sizeof(Parameters), max_threads, min_blocks);
#define TFBS_ADD_MODULE(stem, KERNELS) \
  module = #stem;                      \
  KERNELS(TFBS_ADD)
    TFBS_ADD_MODULE(attention_chunked, TFBS_ATTENTION_CHUNKED_KERNELS)
    TFBS_ADD_MODULE(attention_resident, TFBS_ATTENTION_RESIDENT_KERNELS)
    TFBS_ADD_MODULE(columns, TFBS_COLUMNS_KERNELS)
    TFBS_ADD_MODULE(conv, TFBS_CONV_KERNELS)
    TFBS_ADD_MODULE(gather, TFBS_GATHER_KERNELS)
    TFBS_ADD_MODULE(int8, TFBS_INT8_KERNELS)
    TFBS_ADD_MODULE(matmul, TFBS_MATMUL_KERNELS)
    TFBS_ADD_MODULE(norm_backward, TFBS_NORM_BACKWARD_KERNELS)
    TFBS_ADD_MODULE(norm_forward, TFBS_NORM_FORWARD_KERNELS)
    TFBS_ADD_MODULE(sampled, TFBS_SAMPLED_KERNELS)
    TFBS_ADD_MODULE(windows, TFBS_WINDOWS_KERNELS)
    TFBS_ADD_MODULE(programs, TFBS_PROGRAMS_KERNELS)
    return kernels;
  }();
  return *catalog;
}

const Kernel* FindKernel(std::string_view name) {
  static const auto* index = [] {
    auto* by_name = new std::unordered_map<std::string_view, const Kernel*>;
    for (const Kernel& kernel : Catalog()) (*by_name)[kernel.name] = &kernel;
    return by_name;
  }();
  const auto found = index->find(name);
  return found == index->end() ? nullptr : found->second;
}

}  // namespace tfbs::cuda
