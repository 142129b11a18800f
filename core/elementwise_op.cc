// Any chain of elementwise ops, in one pass. elementwise_args.h describes its program.
#include <algorithm>
#include <optional>

#include "core/schemas.h"

namespace tfbs {
namespace {

// Gives nothing if the tensor is broadcast along an axis between two along which it is not.
std::optional<ElementwiseArgs::Operand> OperandOf(const Tensor& tensor, const Shape& shape) {
  int first = 0, end = tensor.rank() - 1;
  while (first < end && tensor.shape[first] == 1) ++first;
  while (first < end && tensor.shape[end - 1] == 1) --end;
  if (!std::equal(&shape[first], &shape[end], &tensor.shape[first])) return {};
  return {{tensor.in(), tensor.rows(), Product(shape, end, tensor.rank() - 1)}};
}

class Elementwise : public Op {
  using Kind = Instruction::Kind;
  enum { kX, kConstants = ElementwiseArgs::kMostInputs };

  // "program" has three numbers for each instruction.
  Status Configure(const Attributes& attributes) override {
    const Shape numbers = attributes.Get<Shape>("program");
    const int64_t count = numbers.size() / 3;
    if (numbers.size() % 3) {
      return InvalidArgument("program must have three numbers an instruction");
    }
    TFBS_RETURN_IF_ERROR(CheckRange("the number of instructions", count, 1, Instruction::kMost));
    for (int64_t i = 0; i < count; ++i) TFBS_RETURN_IF_ERROR(AddInstruction(&numbers[3 * i]));
    if (program_.back().reads()) return InvalidArgument("the last instruction must compute");
    return {};
  }

  Status AddInstruction(const int64_t* numbers) {
    TFBS_RETURN_IF_ERROR(
        CheckRange("an instruction's kind", numbers[0], 0, static_cast<int>(Kind::kSwappedInput)));
    const Kind kind = static_cast<Kind>(numbers[0]);
    if (kind == Kind::kProduct || kind == Kind::kState || kind == Kind::kSelect) {
      return InvalidArgument("an instruction of kind ", numbers[0], " is only for a recurrence");
    }
    const int64_t choices = kind == Kind::kConstant           ? Instruction::kMost
                            : Instruction{kind, 0, 0}.reads() ? ElementwiseArgs::kMostInputs
                                                              : program_.size();
    for (int i : {1, 2}) {
      TFBS_RETURN_IF_ERROR(CheckRange("an instruction's operand", numbers[i], 0, choices - 1));
    }
    program_.push_back({kind, static_cast<int32_t>(numbers[1]), static_cast<int32_t>(numbers[2])});
    return {};
  }

  Status InferOutputs(const Tensors& in, Tensors& out) const override {
    const Tensor& x = in[kX];
    TFBS_RETURN_IF_ERROR(CheckFloat("x", x));
    TFBS_RETURN_IF_ERROR(CheckRange("the rank of x", x.rank(), 2, 5));
    for (int i = kX + 1; i < kConstants; ++i) {
      if (in[i]) TFBS_RETURN_IF_ERROR(CheckOperand(schema().inputs[i].name, in[i], x));
    }
    TFBS_RETURN_IF_ERROR(
        CheckLike("constants", in[kConstants], DType::kFloat32, {kUnknownSize, x.shape.back()}));
    for (const Instruction& each : program_) {
      if (each.reads()) TFBS_RETURN_IF_ERROR(CheckRead(each, in));
    }
    out[0] = Like(x);
    return {};
  }

  // It has the shape of x, or is broadcast along some of the first axes and some of those before
  // the channels.
  static Status CheckOperand(const char* name, const Tensor& operand, const Tensor& x) {
    Shape shape = x.shape;
    for (int axis = 0; axis < std::min(operand.rank(), x.rank() - 1); ++axis) {
      if (operand.shape[axis] == 1) shape[axis] = 1;
    }
    TFBS_RETURN_IF_ERROR(CheckLike(name, operand, x.dtype, shape));
    const auto is_known = [](const Shape& sizes) {
      return *std::min_element(sizes.begin(), sizes.end()) >= 0;
    };
    if (!is_known(x.shape) || !is_known(operand.shape) || OperandOf(operand, x.shape)) return {};
    return InvalidArgument(name, " of shape ", ToString(operand.shape), " cannot be broadcast to ",
                           ToString(x.shape), " along an axis between two that it has");
  }

  // Checks that the inputs have what the instruction reads.
  Status CheckRead(const Instruction& read, const Tensors& in) const {
    const int slot = read.kind == Kind::kConstant ? int{kConstants} : read.first;
    if (!in[slot]) {
      return InvalidArgument("the program reads ", schema().inputs[slot].name,
                             ", which is not given");
    }
    const int64_t rows = in[slot].shape[0], channels = in[kX].shape.back();
    if (read.kind == Kind::kConstant && rows >= 0) {
      return CheckRange("a constant's number", read.first, 0, rows - 1);
    }
    constexpr int kMost = ElementwiseArgs::kMostSwappedChannels;
    if (read.kind == Kind::kSwappedInput && channels >= 0 && (channels % 2 || channels > kMost)) {
      return InvalidArgument("to swap their halves, the channels must be even and at most ", kMost,
                             ", got ", channels);
    }
    return {};
  }

  bool MayPad(const Tensors& in, int input, int axis) const override {
    return input != kConstants && axis < in[kX].rank() - 1;
  }

  Problem Bind(const Tensors& in, const Tensors& out) const override {
    ElementwiseArgs args{};
    args.rows = in[kX].rows();
    args.channels = in[kX].shape.back();
    for (int i = kX; i < kConstants; ++i) {
      if (in[i]) args.x[i] = *OperandOf(in[i], in[kX].shape);
    }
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
  static_assert(ElementwiseArgs::kMostInputs == 6);
  return {"Elementwise",
          "elementwise",
          {{"x"},
           {"second", kOptional},
           {"third", kOptional},
           {"fourth", kOptional},
           {"fifth", kOptional},
           {"sixth", kOptional},
           {"constants", kOptional}},
          {{"y"}},
          {{"program", Shape{}}},
          MakeOp<Elementwise>,
          // On a GPU, a thread may read the other half of a row that another has written.
          {{0, 0, /*only_on_cpu=*/true}}};
}

}  // namespace tfbs
