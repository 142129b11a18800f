// A recurrent layer over a whole sequence. recurrence_args.h describes its cell.
#include "core/panels.h"
#include "core/schemas.h"

namespace tfbs {
namespace {

using Kind = Instruction::Kind;

class Recurrence : public Op {
  enum { kX, kInitial, kTiles, kConstants, kScales, kMask };
  enum { kLast, kY };

  // "cell" has three numbers for each instruction. "results" has an instruction for each of the
  // "states", and one more if there is a y.
  Status Configure(const Attributes& attributes) override {
    TFBS_RETURN_IF_ERROR(GetTiledPlan(attributes, plan_, tiles_));
    const Shape numbers = attributes.Get<Shape>("cell");
    const int64_t count = numbers.size() / 3;
    if (numbers.size() % 3) return InvalidArgument("cell must have three numbers an instruction");
    TFBS_RETURN_IF_ERROR(CheckRange("the number of instructions", count, 1, Instruction::kMost));
    states_ = attributes.Get<int64_t>("states");
    TFBS_RETURN_IF_ERROR(CheckRange("states", states_, 1, Instruction::kMost));
    for (int64_t i = 0; i < count; ++i) TFBS_RETURN_IF_ERROR(AddInstruction(&numbers[3 * i]));
    results_ = attributes.Get<Shape>("results");
    TFBS_RETURN_IF_ERROR(
        CheckRange("the number of results", results_.size(), states_, states_ + 1));
    for (int64_t result : results_)
      TFBS_RETURN_IF_ERROR(CheckRange("results", result, 0, count - 1));
    return {};
  }

  Status AddInstruction(const int64_t* numbers) {
    TFBS_RETURN_IF_ERROR(
        CheckRange("an instruction's kind", numbers[0], 0, static_cast<int>(Kind::kTanh)));
    const Kind kind = static_cast<Kind>(numbers[0]);
    const int64_t most = kind == Kind::kProduct    ? plan_->outputs() - units()
                         : kind == Kind::kState    ? states_ - 1
                         : kind <= Kind::kConstant ? ConvGeometry::kMaxExtent
                                                   : static_cast<int64_t>(cell_.size()) - 1;
    for (int i : {1, 2}) {
      TFBS_RETURN_IF_ERROR(CheckRange("an instruction's operand", numbers[i], 0, most));
    }
    cell_.push_back({kind, static_cast<int32_t>(numbers[1]), static_cast<int32_t>(numbers[2])});
    return {};
  }

  Status InferOutputs(const Tensors& in, Tensors& out) const override {
    const Tensor& x = in[kX];
    TFBS_RETURN_IF_ERROR(CheckLike("x", x, DType::kFloat32, Shape(3, kUnknownSize)));
    const int64_t steps = x.shape[0], batch = x.shape[1];
    out[kLast] = {DType::kFloat32, {states_, batch, units()}};
    TFBS_RETURN_IF_ERROR(CheckLike("initial", in[kInitial], DType::kFloat32, out[kLast].shape));
    TFBS_RETURN_IF_ERROR(CheckLike("the packed weights", in[kTiles],
                                   in[kScales] ? DType::kInt8 : DType::kFloat32,
                                   {tiles_, kTileSide, kTileSide}));
    TFBS_RETURN_IF_ERROR(CheckLike("scales", in[kScales], DType::kFloat32, {plan_->outputs()}));
    TFBS_RETURN_IF_ERROR(
        CheckLike("constants", in[kConstants], DType::kFloat32, {kUnknownSize, units()}));
    TFBS_RETURN_IF_ERROR(CheckLike("mask", in[kMask], DType::kBool, {steps, batch}));
    for (const Instruction& each : cell_) TFBS_RETURN_IF_ERROR(CheckReads(each, in));
    if (static_cast<int64_t>(results_.size()) > states_) {
      out[kY] = {DType::kFloat32, {steps, batch, units()}};
    }
    return {};
  }

  // Checks that the inputs have what the instruction reads.
  Status CheckReads(const Instruction& instruction, const Tensors& in) const {
    const int64_t width = in[kX].shape[2], constants = in[kConstants].shape[0];
    if (instruction.kind == Kind::kInput && width != kUnknownSize) {
      return CheckRange("a column of x", instruction.first, 0, width - units());
    }
    if (instruction.kind == Kind::kConstant && constants != kUnknownSize) {
      return CheckRange("a constant's number", instruction.first, 0, constants - 1);
    }
    if (instruction.kind == Kind::kSelect && !in[kMask]) {
      return InvalidArgument("a cell that selects needs a mask");
    }
    return {};
  }

  bool MayPad(const Tensors&, int input, int axis) const override {
    return axis == 1 && (input == kX || input == kInitial || input == kMask);
  }

  Problem Bind(const Tensors& in, const Tensors& out) const override {
    const Shape& shape = in[kX].shape;
    const Weights weights{plan_.get(), Packing::kTiles, false, in[kTiles].in(),
                          {},          in[kScales].in()};
    return RecurrenceArgs{{weights, Activation::kNone, shape[1], {}, {}, {}, {}},
                          shape[0],
                          shape[1],
                          units(),
                          states_,
                          shape[2],
                          plan_->outputs(),
                          cell_.data(),
                          static_cast<int64_t>(cell_.size()),
                          results_.data(),
                          in[kX].in().as<const float>(),
                          in[kInitial].in().as<const float>(),
                          in[kConstants].in().as<const float>(),
                          in[kMask].in().as<const bool>(),
                          out[kLast].out().as<float>(),
                          out[kY].out().as<float>()};
  }

  int64_t units() const { return plan_->inputs(); }

  std::shared_ptr<const LayoutPlan> plan_;
  int64_t tiles_, states_;
  std::vector<Instruction> cell_;
  Shape results_;
};

}  // namespace

OpSchema RecurrenceSchema() {
  return {
      "Recurrence",
      "recurrence",
      {{"x"}, {"initial"}, {"tiles"}, {"constants"}, {"scales", kOptional}, {"mask", kOptional}},
      {{"last"}, {"y", kOptional}},
      {{"layout", kPlan}, {"states", int64_t{1}}, {"cell", Shape{}}, {"results", Shape{}}},
      MakeOp<Recurrence>};
}

}  // namespace tfbs
