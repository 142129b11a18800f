// Any chain of elementwise ops on images, in one pass. elementwise_args.h describes its program.
#include <algorithm>

#include "core/schemas.h"

namespace tfbs {
namespace {

class Elementwise : public Op {
  using Kind = Instruction::Kind;
  enum { kVectors = ElementwiseArgs::kMostInputs, kConstants };

  // "program" has three numbers for each instruction.
  Status Configure(const Attributes& attributes) override {
    const Shape numbers = attributes.Get<Shape>("program");
    const int64_t count = numbers.size() / 3;
    if (numbers.size() % 3)
      return InvalidArgument("program must have three numbers an instruction");
    TFBS_RETURN_IF_ERROR(CheckRange("the number of instructions", count, 1, Instruction::kMost));
    for (int64_t i = 0; i < count; ++i) TFBS_RETURN_IF_ERROR(AddInstruction(&numbers[3 * i]));
    return program_.back().reads() ? InvalidArgument("the last instruction must compute")
                                   : Status{};
  }

  Status AddInstruction(const int64_t* numbers) {
    TFBS_RETURN_IF_ERROR(
        CheckRange("an instruction's kind", numbers[0], 0, static_cast<int>(Kind::kUnless)));
    const Kind kind = static_cast<Kind>(numbers[0]);
    if (kind == Kind::kProduct || kind == Kind::kSelect) {
      return InvalidArgument("an instruction of kind ", numbers[0], " is only for a recurrence");
    }
    const int64_t most = kind == Kind::kInput      ? ElementwiseArgs::kMostInputs - 1
                         : kind <= Kind::kConstant ? Instruction::kMost - 1
                                                   : static_cast<int64_t>(program_.size()) - 1;
    for (int i : {1, 2}) {
      TFBS_RETURN_IF_ERROR(CheckRange("an instruction's operand", numbers[i], 0, most));
    }
    program_.push_back({kind, static_cast<int32_t>(numbers[1]), static_cast<int32_t>(numbers[2])});
    return {};
  }

  Status InferOutputs(const Tensors& in, Tensors& out) const override {
    const Tensor& x = in[0];
    TFBS_RETURN_IF_ERROR(CheckFloat("x", x));
    TFBS_RETURN_IF_ERROR(CheckRange("the rank of x", x.rank(), 2, 5));
    for (int i = 1; i < kVectors; ++i) {
      TFBS_RETURN_IF_ERROR(CheckLike(schema().inputs[i].name, in[i], x.dtype, x.shape));
    }
    const int64_t batch = x.shape[0], channels = x.shape.back();
    TFBS_RETURN_IF_ERROR(
        CheckLike("vectors", in[kVectors], x.dtype, {kUnknownSize, batch, channels}));
    TFBS_RETURN_IF_ERROR(
        CheckLike("constants", in[kConstants], DType::kFloat32, {kUnknownSize, channels}));
    for (const Instruction& each : program_) {
      if (each.reads()) TFBS_RETURN_IF_ERROR(CheckRead(each, in));
    }
    out[0] = Like(x);
    return {};
  }

  // Checks that the inputs have what the instruction reads.
  Status CheckRead(const Instruction& read, const Tensors& in) const {
    const bool is_image = read.kind == Kind::kInput;
    const int slot = is_image ? read.first : read.kind == Kind::kState ? kVectors : kConstants;
    const char* const name = schema().inputs[slot].name;
    if (!in[slot]) return InvalidArgument("the program reads ", name, ", which is not given");
    const int64_t rows = in[slot].shape[0];
    if (is_image || rows < 0 || read.first < rows) return {};
    return InvalidArgument("the program reads number ", read.first, " of ", rows, " ", name);
  }

  bool MayPad(const Tensors& in, int input, int axis) const override {
    return input < kVectors ? axis < in[0].rank() - 1 : input == kVectors && axis == 1;
  }

  Problem Bind(const Tensors& in, const Tensors& out) const override {
    const Shape& shape = in[0].shape;
    ElementwiseArgs args{};
    args.batch = shape[0];
    args.positions = Product(shape, 1, in[0].rank() - 1);
    args.channels = shape.back();
    for (int i = 0; i < kVectors; ++i) args.x[i] = in[i].in();
    args.vectors = in[kVectors].in();
    args.constants = in[kConstants].in().as<const float>();
    args.y = out[0].out();
    args.instructions = program_.size();
    std::copy(program_.begin(), program_.end(), args.program);
    return args;
  }

  std::vector<Instruction> program_;
};

}  // namespace

OpSchema ElementwiseSchema() {
  static_assert(ElementwiseArgs::kMostInputs == 4);
  return {"Elementwise",
          "elementwise",
          {{"x"},
           {"second", kOptional},
           {"third", kOptional},
           {"fourth", kOptional},
           {"vectors", kOptional},
           {"constants", kOptional}},
          {{"y"}},
          {{"program", Shape{}}},
          MakeOp<Elementwise>,
          {{0, 0}, {1, 0}, {2, 0}, {3, 0}}};
}

}  // namespace tfbs
