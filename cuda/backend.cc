#include "cuda/backend.h"

#include <algorithm>

#include "core/call_counts.h"
#include "cuda/driver/images.h"
#include "cuda/launch/launchers.h"

namespace tfbs::cuda {
namespace {

std::string Describe(const OpSchema& schema, const Tensors& inputs) {
  std::string text = Concat(schema.label, " of");
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i]) continue;
    text += Concat(i ? ", " : " ", schema.inputs[i].name, " ", inputs[i].dtype,
                   ToString(inputs[i].shape));
  }
  return text;
}

Status Enqueue(const Problem& problem, void* workspace, const Stream& stream) {
  TFBS_RETURN_IF_ERROR(GetDriver().status);
  Handle owner = nullptr;
  TFBS_RETURN_IF_ERROR(TFBS_DRIVER_CALL(cuStreamGetCtx, stream.handle, &owner));
  return WithContext(owner, [&]() -> Status {
    Context* context = nullptr;
    TFBS_RETURN_IF_ERROR(Context::Current(context));
    const Queue queue(*context, stream);
    const Status launched = std::visit(
        [&](const auto& args) { return Launch(args, Workspace(workspace), queue); }, problem);
    const Status finished = queue.Finish();  // also for those launches that came before a failure
    return launched.ok() ? finished : launched;
  });
}

}  // namespace

int64_t WorkspaceBytes(const Op& op, const Tensors& inputs, const Tensors& outputs) {
  Workspace workspace;
  std::visit([&](const auto& args) { Reserve(args, workspace); }, op.Bind(inputs, outputs));
  return workspace.bytes();
}

Status Run(const Op& op, const Tensors& inputs, const Tensors& outputs, void* workspace,
           const Stream& stream) {
  const Status status = Enqueue(op.Bind(inputs, outputs), workspace, stream);
  if (!status.ok()) return status.In(Describe(op.schema(), inputs));
  CallCount(Backend::kCuda, op.schema()).fetch_add(1, std::memory_order_relaxed);
  return {};
}

Tuning& GetTuning() {
  static auto* tuning = new Tuning;
  return *tuning;
}

std::vector<std::string> Architectures() {
  std::vector<std::string> targets;
  for (const Image& image : EmbeddedImages()) {
    if (!std::count(targets.begin(), targets.end(), image.target)) targets.push_back(image.target);
  }
  return targets;
}

}  // namespace tfbs::cuda
