#include "cpu/builds.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <map>

#include "cpu/backend.h"

namespace tfbs::cpu {

#define TFBS_DECLARE_BUILD(isa) \
  namespace isa {               \
  extern const Build kBuild;    \
  }
TFBS_DECLARE_BUILD(avx512_bf16)
TFBS_DECLARE_BUILD(avx512)
TFBS_DECLARE_BUILD(avx2)
TFBS_DECLARE_BUILD(neon)
TFBS_DECLARE_BUILD(generic)

namespace {

std::vector<const Build*> DetectBuilds() {
  std::vector<const Build*> builds;
#if defined(__x86_64__)
  // Every processor with these two has F16C, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      if (__builtin_cpu_supports("avx512bf16")) builds.push_back(&avx512_bf16::kBuild);
      builds.push_back(&avx512::kBuild);
    }
    builds.push_back(&avx2::kBuild);
  }
#elif defined(__aarch64__)
  builds.push_back(&neon::kBuild);
#endif
  builds.push_back(&generic::kBuild);
  return builds;
}

// A cap that names another architecture's instruction set counts as one of the same width.
Status CappedBuild(const Build*& build) {
  const std::map<std::string, int> ranks = {
      {"generic", 0}, {"neon", 1}, {"avx2", 2}, {"avx512", 3}, {"avx512_bf16", 3}};
  const char* cap = std::getenv("TF_BLOCKSPARSE_ISA");
  const auto limit = ranks.find(cap && *cap ? cap : "avx512");
  if (limit == ranks.end()) {
    return InvalidArgument("TF_BLOCKSPARSE_ISA must be avx512, avx2, neon or generic, got '", cap,
                           "'");
  }
  build = *std::find_if(SupportedBuilds().begin(), SupportedBuilds().end(),
                        [&](const Build* b) { return ranks.at(b->name) <= limit->second; });
  return {};
}

std::atomic<const Build*> active{nullptr};

}  // namespace

const std::vector<const Build*>& SupportedBuilds() {
  static const auto* builds = new std::vector<const Build*>(DetectBuilds());
  return *builds;
}

Status ActiveBuild(const Build*& build) {
  build = active;
  if (build) return {};
  TFBS_RETURN_IF_ERROR(CappedBuild(build));
  active = build;
  return {};
}

const Build& BuildForLanes(const Build& build, [[maybe_unused]] int64_t size) {
#if defined(__x86_64__)
  if (build.lanes > avx2::kBuild.lanes && size <= avx2::kBuild.lanes) return avx2::kBuild;
#endif
  return build;
}

std::vector<std::string> SupportedIsas() {
  std::vector<std::string> names;
  for (const Build* build : SupportedBuilds()) names.push_back(build->name);
  return names;
}

Status ActiveIsa(std::string& name) {
  const Build* build;
  TFBS_RETURN_IF_ERROR(ActiveBuild(build));
  name = build->name;
  return {};
}

Status SetIsa(const std::string& name) {
  for (const Build* build : SupportedBuilds()) {
    if (name != build->name) continue;
    active = build;
    return {};
  }
  return InvalidArgument("this machine cannot run CPU kernels for '", name, "'");
}

}  // namespace tfbs::cpu
