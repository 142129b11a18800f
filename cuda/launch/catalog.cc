#include "cuda/launch/catalog.h"

#include <unordered_map>

namespace tfbs::cuda {

const std::deque<Kernel>& Catalog() {
  static const auto* catalog = [] {
    auto* kernels = new std::deque<Kernel>;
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
