// A TensorFlow node of one of the ops, as every adapter in this folder sees it.
//
// SavedModels keep this form for good. The op is named "TfBlocksparse" + the schema's name. Each
// slot `s` has a type attribute `Ts`: a type if the slot is required, or else a list of at most one
// type that is empty by default, so a later release can append optional slots.
//
// TensorFlow never frees an eager kernel, and makes one for each value of the attributes. So each
// op has an eager form, which takes them as its last inputs instead: "options", a serialized
// NameAttrList, and then, if the op has one, "plan", which is a digest and the encoded plan.
#ifndef TFBS_TF_OPS_NODE_H_
#define TFBS_TF_OPS_NODE_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "core/op.h"
#include "tensorflow/core/framework/node_def_util.h"

namespace tfbs::tf_ops {

namespace tf = ::tensorflow;

inline constexpr std::string_view kOpPrefix = "TfBlocksparse";

inline std::string OpName(const OpSchema& schema) { return Concat(kOpPrefix, schema.name); }
inline std::string EagerName(const OpSchema& schema) { return OpName(schema) + "Eager"; }
inline std::string TypeAttribute(const OpSchema::Slot& slot) { return Concat("T", slot.name); }

absl::Status ToTensorFlow(const Status& status);

class Node {
 public:
  using FindAttribute = std::function<const tf::AttrValue*(const std::string&)>;  // or null

  absl::Status Init(const OpSchema& schema, const FindAttribute& find);
  absl::Status Init(const tf::NodeDef& definition);

  // An eager form's node has no op until a copy of it is given the attributes.
  bool is_eager() const { return !op_; }
  absl::Status SetAttributes(std::string_view options, EncodedPlan plan);

  const OpSchema& schema() const { return *schema_; }
  const Op& op() const { return *op_; }

  // The slot of each of the node's inputs and outputs. Absent slots have none.
  const std::vector<int>& input_slots() const { return inputs_.slots; }
  const std::vector<int>& output_slots() const { return outputs_.slots; }

  // A tensor for each slot, with its dtype and nothing else.
  const Tensors& blank_inputs() const { return inputs_.blanks; }
  const Tensors& blank_outputs() const { return outputs_.blanks; }

  // Op::Infer, which must give the outputs that the node declares.
  absl::Status Infer(const Tensors& inputs, Tensors& outputs) const;

 private:
  struct Side {
    Status Read(const std::vector<OpSchema::Slot>& schema, const FindAttribute& find);

    std::vector<int> slots;
    Tensors blanks;
  };

  absl::Status Read(const OpSchema& schema, const FindAttribute& find);
  absl::Status Create(const FindAttribute& find, EncodedPlan plan);

  const OpSchema* schema_ = nullptr;
  std::shared_ptr<const Op> op_;
  Side inputs_, outputs_;
};

// Numbers unknown sizes, so that each can be found again among the outputs of Infer.
template <class Source>
class UnknownSizes {
 public:
  int64_t Add(Source source) {
    sources_.push_back(source);
    return kUnknownSize - static_cast<int64_t>(sources_.size());
  }

  // `size` is below kUnknownSize.
  const Source& Find(int64_t size) const { return sources_[kUnknownSize - 1 - size]; }

 private:
  std::vector<Source> sources_;
};

}  // namespace tfbs::tf_ops

#endif  // TFBS_TF_OPS_NODE_H_
