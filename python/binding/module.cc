// tf_blocksparse._native: the ops on raw addresses, with no TensorFlow. It trusts its caller to
// pass buffers of the sizes that a Call reports.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <tuple>

#include "core/call_counts.h"
#include "core/op.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "cuda/driver/images.h"
#include "cuda/kernels/parameters.h"
#include "cuda/launch/catalog.h"
#include "python/binding/thread_pool.h"

namespace py = pybind11;

namespace tfbs {
namespace {

using Specs = std::map<std::string, std::tuple<std::string, Shape>>;  // slot -> (dtype, shape)
using Addresses = std::map<std::string, uintptr_t>;

void Raise(const Status& status) {
  if (status.code() == Status::Code::kInvalidArgument) throw py::value_error(status.message());
  if (!status.ok()) throw std::runtime_error(status.message());
}

// One op on inputs of fixed dtypes and shapes.
class Call {
 public:
  Call(const std::string& name, const py::dict& attributes, const Specs& inputs) {
    const OpSchema* schema = FindOpSchema(name);
    if (!schema) throw py::value_error("there is no op named " + name);
    AttributeMap values;
    for (const auto& item : attributes) {
      const auto key = item.first.cast<std::string>();
      const auto known = schema->defaults.find(key);
      if (known == schema->defaults.end()) throw py::value_error(name + " has no attribute " + key);
      const auto cast = [&](auto model) -> Attribute {
        return item.second.cast<decltype(model)>();
      };
      values[key] = std::visit(cast, known->second);
    }
    Raise(Op::Create(*schema, std::move(values), op_));
    size_t used = 0;
    for (const OpSchema::Slot& slot : schema->inputs) {
      Tensor& tensor = inputs_.emplace_back();
      const auto given = inputs.find(slot.name);
      if (given == inputs.end()) continue;
      const auto& [dtype, shape] = given->second;
      tensor = {DTypeFromName(dtype), shape};
      if (!tensor) throw py::value_error(Concat(slot.name, " has unsupported dtype ", dtype));
      ++used;
    }
    if (used != inputs.size()) throw py::value_error(name + " was given an unknown input");
    Raise(op_->Infer(inputs_, outputs_));
  }

  Specs outputs() const {
    Specs specs;
    for (size_t i = 0; i < outputs_.size(); ++i) {
      const Tensor& tensor = outputs_[i];
      if (tensor) specs[op_->schema().outputs[i].name] = {Name(tensor.dtype), tensor.shape};
    }
    return specs;
  }

  int64_t CpuWorkspace(int threads) const {
    return cpu::WorkspaceBytesNow(*op_, inputs_, outputs_, threads);
  }
  int64_t CudaWorkspace() const { return cuda::WorkspaceBytes(*op_, inputs_, outputs_); }

  void RunCpu(const Addresses& inputs, const Addresses& outputs, uintptr_t workspace,
              int threads) const {
    static auto* pool = new ThreadPool;
    pool->Reserve(threads - 1);
    Raise(cpu::Run(*op_, Place(inputs_, op_->schema().inputs, inputs),
                   Place(outputs_, op_->schema().outputs, outputs),
                   reinterpret_cast<void*>(workspace),
                   {threads, [](std::function<void()> work) { pool->Schedule(std::move(work)); }}));
  }

  void RunCuda(const Addresses& inputs, const Addresses& outputs, uintptr_t workspace,
               uintptr_t stream, bool allow_tf32) const {
    Raise(cuda::Run(*op_, Place(inputs_, op_->schema().inputs, inputs),
                    Place(outputs_, op_->schema().outputs, outputs),
                    reinterpret_cast<void*>(workspace),
                    {reinterpret_cast<void*>(stream), allow_tf32}));
  }

 private:
  static Tensors Place(Tensors tensors, const std::vector<OpSchema::Slot>& slots,
                       const Addresses& addresses) {
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (tensors[i]) tensors[i].data = reinterpret_cast<void*>(addresses.at(slots[i].name));
    }
    return tensors;
  }

  std::unique_ptr<Op> op_;
  Tensors inputs_, outputs_;
};

void BindCall(py::module_& module) {
  using NoGil = py::call_guard<py::gil_scoped_release>;
  py::class_<Call>(module, "Call")
      .def(py::init<const std::string&, const py::dict&, const Specs&>(), py::arg("op"),
           py::arg("attributes"), py::arg("inputs"))
      .def_property_readonly("outputs", &Call::outputs)
      .def("cpu_workspace", &Call::CpuWorkspace, py::arg("threads"))
      .def("cuda_workspace", &Call::CudaWorkspace)
      .def("run_cpu", &Call::RunCpu, NoGil(), py::arg("inputs"), py::arg("outputs"),
           py::arg("workspace"), py::arg("threads"))
      .def("run_cuda", &Call::RunCuda, NoGil(), py::arg("inputs"), py::arg("outputs"),
           py::arg("workspace"), py::arg("stream"), py::arg("allow_tf32"));
}

void BindDiagnostics(py::module_& module) {
  module.def("cpu_isa", [] {
    std::string name;
    Raise(cpu::ActiveIsa(name));
    return name;
  });
  module.def("supported_isas", cpu::SupportedIsas);
  module.def("set_isa", [](const std::string& name) { Raise(cpu::SetIsa(name)); });
  module.def("plan_attribute",
             [](const std::string& op) { return FindOpSchema(op)->plan_attribute(); });
  module.def("cuda_archs", cuda::Architectures);
  module.def(
      "tune_cuda",
      [](const std::string& tile, int splits, int multiprocessors) {
        cuda::GetTuning() = {tile, splits, multiprocessors};
      },
      py::arg("tile") = "", py::arg("splits") = 0, py::arg("multiprocessors") = 0);
  module.def("cuda_runs_on", &cuda::RunsOn);
  module.def("cuda_target", [](const std::string& name, int capability) {
    const cuda::Image* image = cuda::FindImage(name, capability);
    return image ? image->target : nullptr;
  });
  module.def("call_counts", [] {
    std::map<std::string, std::map<std::string, int64_t>> counts;
    for (const OpSchema& schema : OpSchemas()) {
      counts["cpu"][schema.name] = CallCount(Backend::kCpu, schema);
      counts["cuda"][schema.name] = CallCount(Backend::kCuda, schema);
    }
    return counts;
  });
  // Kernel name -> (module, parameter bytes, launches so far).
  module.def("cuda_kernels", [] {
    std::map<std::string, std::tuple<std::string, size_t, int64_t>> kernels;
    for (const cuda::Kernel& kernel : cuda::Catalog()) {
      kernels[kernel.name] = {kernel.module, kernel.parameter_bytes, kernel.launches};
    }
    return kernels;
  });
  // (module, target) -> the cubin or PTX.
  module.def("cuda_images", [] {
    py::dict images;
    for (const cuda::Image& image : cuda::EmbeddedImages()) {
      images[py::make_tuple(image.module, image.target)] = py::bytes(image.begin, image.size());
    }
    return images;
  });
}

}  // namespace
}  // namespace tfbs

PYBIND11_MODULE(_native, module) {
  tfbs::BindCall(module);
  tfbs::BindDiagnostics(module);
}
