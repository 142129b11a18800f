// Modules and launches. For a cubin, the interpreter runs the PTX that it was assembled from.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>

#include "tests/emulator/driver/state.h"
#include "tests/emulator/ptx/machine.h"
#include "tests/emulator/ptx/traffic.h"

namespace stand_in {
namespace {

struct Module {
  Context* context;
  std::string ptx;  // empty for one of TensorFlow's
};

struct Function {
  Context* context;
  std::optional<ptx::Kernel> kernel;  // none for one of TensorFlow's
  unsigned max_shared_bytes = 48 * 1024;
};

constexpr int kMaxDynamicSharedBytes = 8;
bool reverse = false;
std::optional<ptx::Traffic> traffic;

std::string ReadFile(const std::filesystem::path& path) {
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  return contents.str();
}

// An image's size is not given, so this reads no further than the first difference.
bool StartsWithFile(const char* image, const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  const std::istreambuf_iterator<char> begin(file), end;
  return begin != end && std::mismatch(begin, end, image).first == end;
}

// The build leaves each cubin's PTX beside it. Gives an empty string for a cubin from elsewhere.
std::string PtxOf(const char* image) {
  if (std::strncmp(image, "\177ELF", 4) != 0) return image;
  std::error_code no_folder;
  for (const auto& entry : std::filesystem::directory_iterator(TFBS_IMAGE_DIR, no_folder)) {
    const std::filesystem::path& path = entry.path();
    if (path.extension() == ".ptx" && StartsWithFile(image, path.parent_path() / path.stem())) {
      return ReadFile(path);
    }
  }
  return "";
}

bool RunsOn(const std::string& ptx, int chip) {
  const std::string directive = ".target sm_";
  const size_t at = ptx.find(directive);
  return at != std::string::npos && std::atoi(&ptx[at + directive.size()]) <= chip;
}

}  // namespace

STAND_IN_API int StandInReverseOrder(int enable) {
  STAND_IN_ENTER();
  reverse = enable;
  return kSuccess;
}

STAND_IN_API int StandInStartCountingTraffic() {
  STAND_IN_ENTER();
  traffic.emplace();
  return kSuccess;
}

// Gives ptx::Traffic's report on the launches since the start. It lasts until the next call.
STAND_IN_API int StandInStopCountingTraffic(const char** report) {
  STAND_IN_ENTER();
  static std::string text;
  if (!traffic) return kInvalidValue;
  text = traffic->Report();
  traffic.reset();
  *report = text.c_str();
  return kSuccess;
}

STAND_IN_API int cuModuleLoadData(Module** module, const char* image) {
  STAND_IN_ENTER();
  if (!current_context) return kInvalidContext;
  std::string ptx = PtxOf(image);
  if (ptx.empty() && call.from_product) {
    return RefusePtx("this cubin is not in " TFBS_IMAGE_DIR " with its PTX; build again");
  }
  if (!ptx.empty() && !RunsOn(ptx, current_context->chip)) return kNoBinaryForGpu;
  *module = new Module{current_context, std::move(ptx)};
  return kSuccess;
}

STAND_IN_API int cuModuleGetFunction(Function** function, Module* module, const char* name) {
  STAND_IN_ENTER();
  try {
    std::optional<ptx::Kernel> kernel = ptx::Decode(module->ptx, name);
    if (!kernel && !module->ptx.empty()) return kNotFound;
    *function = new Function{module->context, std::move(kernel)};
    return kSuccess;
  } catch (const ptx::Refusal& refusal) {
    return RefusePtx(std::string(name) + ", " + refusal.what());
  }
}

// Only TensorFlow loads these, and none of their code is run.
STAND_IN_API int cuModuleLoadFatBinary(Module** module) {
  *module = new Module{current_context, ""};
  return kSuccess;
}

STAND_IN_API int cuFuncSetAttribute(Function* function, int attribute, int value) {
  STAND_IN_ENTER();
  if (attribute != kMaxDynamicSharedBytes) return kSuccess;
  if (value < 0 || value > function->context->max_shared_bytes()) return kInvalidValue;
  function->max_shared_bytes = value;
  return kSuccess;
}

// As on a GPU, a fault inside the kernel is reported by the next synchronisation.
STAND_IN_API int cuLaunchKernel(Function* function, unsigned blocks, unsigned grid_y,
                                unsigned grid_z, unsigned threads, unsigned block_y,
                                unsigned block_z, unsigned shared_bytes, Stream* stream,
                                void** arguments, void**) {
  STAND_IN_ENTER();
  if (!function->kernel) return Count("foreign launches"), kSuccess;
  Context* context = function->context;
  if (context != current_context || (stream && stream->context != context)) return kInvalidHandle;
  if (grid_y != 1 || grid_z != 1 || block_y != 1 || block_z != 1 || blocks < 1 ||
      blocks > INT32_MAX || threads < 1 || threads > ptx::kMaxThreads ||
      shared_bytes > function->max_shared_bytes) {
    return kInvalidValue;
  }
  if (threads > function->kernel->max_threads) return kLaunchOutOfResources;
  Count(stream ? "launches on " + std::to_string(uintptr_t(stream)) : "default stream");
  const std::string fault = ptx::Run({&*function->kernel, arguments, blocks, threads, shared_bytes,
                                      reverse, FindAllocation, traffic ? &*traffic : nullptr});
  if (!fault.empty()) RecordFault(*context, fault);
  return kSuccess;
}

}  // namespace stand_in
