#include "cpu/backend.h"

namespace tfbs::cpu {

int64_t WorkspaceBytes(const Op&, const Tensors&, const Tensors&, int) { return 0; }

Status Run(const Op& op, const Tensors&, const Tensors&, void*, const Threads&) {
  return Unimplemented(op.schema().label, " has no CPU kernel");
}

std::vector<std::string> SupportedIsas() { return {}; }
Status ActiveIsa(std::string&) { return Unimplemented("there are no CPU kernels"); }
Status SetIsa(const std::string&) { return Unimplemented("there are no CPU kernels"); }

}  // namespace tfbs::cpu
