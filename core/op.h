// The one description of an op, which every entry point adapts: OpKernels, XLA and pybind11.
#ifndef TFBS_CORE_OP_H_
#define TFBS_CORE_OP_H_

#include <initializer_list>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/plan.h"
#include "core/problem.h"
#include "core/status.h"
#include "core/tensor.h"

namespace tfbs {

using Attribute = std::variant<bool, int64_t, float, std::string, std::vector<int64_t>>;
using AttributeMap = std::map<std::string, Attribute, std::less<>>;

// Attributes that hold every name of a schema, each with the type of its default.
class Attributes {
 public:
  Attributes(const AttributeMap& values, EncodedPlan plan) : values_(values), plan_(plan) {}

  template <class T>
  const T& Get(std::string_view name) const {
    return std::get<T>(values_.find(name)->second);
  }

  // Reads a string attribute as the enumerator at its position in `choices`.
  template <class Enum>
  Status GetChoice(std::string_view name, std::initializer_list<const char*> choices,
                   Enum& value) const {
    int index = 0;
    TFBS_RETURN_IF_ERROR(FindChoice(name, choices, index));
    value = static_cast<Enum>(index);
    return {};
  }

  EncodedPlan plan() const { return plan_; }

  Status GetActivation(Activation& activation, std::string_view name = "activation") const;
  // Reads the rate in "dropout"; the seed is an input, and is left absent.
  Status GetEpsilon(float& epsilon) const;
  Status GetDropout(Dropout& dropout) const;

 private:
  Status FindChoice(std::string_view name, std::initializer_list<const char*> choices,
                    int& index) const;

  const AttributeMap& values_;
  EncodedPlan plan_;
};

class Op;

// An op's name, inputs, outputs and attributes. Every entry point registers its ops from these.
struct OpSchema {
  struct Slot {
    const char* name;
    bool optional = false;
  };
  // An output that may be written over an input of the same dtype and shape.
  struct Alias {
    int input, output;
    bool only_on_cpu = false;
  };

  const char* name;   // such as "Matmul"
  const char* label;  // what errors call it, such as "matmul"
  std::vector<Slot> inputs;
  std::vector<Slot> outputs;
  AttributeMap defaults;
  std::unique_ptr<Op> (*make)();
  std::vector<Alias> aliases = {};

  // The attribute that holds an encoded layout or mask, or null.
  const char* plan_attribute() const;
};
inline const Attribute kPlan{std::string()};  // the default that marks that attribute
inline constexpr bool kOptional = true;

const std::vector<OpSchema>& OpSchemas();
const OpSchema* FindOpSchema(std::string_view name);

// An op with its attributes checked and its plan made. Immutable, so threads may share it.
// Tensor lists have one entry for each slot of the schema.
class Op {
 public:
  static Status Create(const OpSchema& schema, AttributeMap attributes, std::unique_ptr<Op>& op,
                       EncodedPlan plan = {});
  virtual ~Op() = default;

  const OpSchema& schema() const { return *schema_; }

  // Checks the inputs, and gives the dtypes and shapes of the outputs. Sizes may be unknown.
  Status Infer(const Tensors& inputs, Tensors& outputs) const;

  // Checks what shapes cannot tell, in inputs that Infer passed and that are on the host. A GPU
  // would have to be waited for, so its kernels give NaN for what this refuses.
  virtual Status CheckValues(const Tensors& /*inputs*/) const { return {}; }

  // The kernel's arguments, for tensors that Infer passed and gave. The op must outlive them.
  virtual Problem Bind(const Tensors& inputs, const Tensors& outputs) const = 0;

  // Whether the true part of every result stays right when this axis of this input is padded with
  // zeros. XLA pads a size that is only known at run time up to its bound.
  virtual bool MayPad(const Tensors& /*inputs*/, int /*input*/, int /*axis*/) const {
    return false;
  }

 protected:
  virtual Status Configure(const Attributes& attributes) = 0;
  virtual Status InferOutputs(const Tensors& inputs, Tensors& outputs) const = 0;

 private:
  const OpSchema* schema_ = nullptr;
};

template <class Derived>
std::unique_ptr<Op> MakeOp() {
  return std::make_unique<Derived>();
}

// Checks the seed input of an op that has dropout.
Status CheckSeed(const Dropout& dropout, const Tensor& seed);

}  // namespace tfbs

#endif  // TFBS_CORE_OP_H_
