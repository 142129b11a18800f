// Finds out which instruction sets the processor has, and chooses among the builds of the kernels.
#include "cpu/builds.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <map>

#include "cpu/backend.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace tfbs::cpu {

#define TFBS_DECLARE_BUILD(isa)         \
  namespace isa {                       \
  extern const Build kBuild;            \
  extern const Int8Kernels kInt8Panels; \
  extern const AmxKernels kAmxPanels;   \
  }
TFBS_DECLARE_BUILD(amx)
TFBS_DECLARE_BUILD(avx512_bf16)
TFBS_DECLARE_BUILD(avx512_vnni)
TFBS_DECLARE_BUILD(avx512)
TFBS_DECLARE_BUILD(avx2_vnni)
TFBS_DECLARE_BUILD(avx2)
TFBS_DECLARE_BUILD(neon_dot)
TFBS_DECLARE_BUILD(neon)
TFBS_DECLARE_BUILD(generic)
TFBS_DECLARE_BUILD(plain_amx)
TFBS_DECLARE_BUILD(plain_avx512_vnni)
TFBS_DECLARE_BUILD(plain_avx512)
TFBS_DECLARE_BUILD(plain_avx2_vnni)

namespace {

// An instruction for dot products of bytes helps only the int8 kernels. So such a build is a copy
// of its base build with those kernels replaced, and nothing else is compiled for it.
#define TFBS_WITH_INT8(base, isa) WithInt8(base::kBuild, #isa, isa::kInt8Panels)
[[maybe_unused]] const Build* WithInt8(Build build, const char* name, const Int8Kernels& int8) {
  build.name = name;
  build.int8 = &int8;
  return new Build(build);
}

#define TFBS_WITH_AMX(base, isa) WithAmx(base::kBuild, #isa, isa::kAmxPanels)
[[maybe_unused]] const Build* WithAmx(Build build, const char* name, const AmxKernels& amx) {
  build.name = name;
  build.amx = &amx;
  return new Build(build);
}

#if defined(__x86_64__)
// Linux kills a process that uses the matrix registers without asking. It refuses before version
// 5.16, and where a thread's signal stack could not hold them.
bool MayUseAmx() {
  constexpr unsigned kBFloat16 = 1 << 22, kTiles = 1 << 24, kInt8 = 1 << 25;
  constexpr unsigned kNeeded = kBFloat16 | kTiles | kInt8;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kNeeded) == kNeeded &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// Older compilers have no name for this feature.
bool HasAvxVnni() {
  constexpr unsigned kAvxVnni = 1 << 4;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & kAvxVnni) != 0;
}
#endif

std::vector<const Build*> DetectBuilds() {
  std::vector<const Build*> builds;
#if defined(__x86_64__)
  // Every processor with these two has F16C, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      if (__builtin_cpu_supports("avx512vnni")) {
        if (__builtin_cpu_supports("avx512bf16")) {
          if (MayUseAmx()) builds.push_back(TFBS_WITH_AMX(avx512_bf16, amx));
          builds.push_back(&avx512_bf16::kBuild);
        }
        builds.push_back(TFBS_WITH_INT8(avx512, avx512_vnni));
      }
      builds.push_back(&avx512::kBuild);
    }
    if (HasAvxVnni()) builds.push_back(TFBS_WITH_INT8(avx2, avx2_vnni));
    builds.push_back(&avx2::kBuild);
  }
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) builds.push_back(TFBS_WITH_INT8(neon, neon_dot));
  builds.push_back(&neon::kBuild);
#endif
  builds.push_back(&generic::kBuild);
#ifdef TFBS_PLAIN_BUILDS
  // For tests: other processors' kernels, with plain code in the place of their instructions.
  builds.push_back(TFBS_WITH_INT8(generic, plain_avx512_vnni));
  if (builds.size() > 2) builds.push_back(TFBS_WITH_INT8(generic, plain_avx512));  // with AVX2
  builds.push_back(TFBS_WITH_INT8(generic, plain_avx2_vnni));
  builds.push_back(TFBS_WITH_AMX(generic, plain_amx));
#endif
  return builds;
}

// A cap that names another architecture's instruction set counts as one of the same width.
// The default cap leaves out AMX, whose kernel has not yet run on hardware.
Status CappedBuild(const Build*& build) {
  const std::map<std::string, int> ranks = {{"generic", 0},     {"neon", 1},        {"neon_dot", 1},
                                            {"avx2", 2},        {"avx2_vnni", 2},   {"avx512", 3},
                                            {"avx512_vnni", 3}, {"avx512_bf16", 3}, {"amx", 4}};
  const char* cap = std::getenv("TF_BLOCKSPARSE_ISA");
  const auto limit = ranks.find(cap && *cap ? cap : "avx512");
  if (limit == ranks.end()) {
    return InvalidArgument("TF_BLOCKSPARSE_ISA must be amx, avx512, avx2, neon or generic, got '",
                           cap, "'");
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
  for (const Build* build : SupportedBuilds()) {
    names.push_back(build->name);
    if (build == &generic::kBuild) break;  // any after it are for tests, which ask by name
  }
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
