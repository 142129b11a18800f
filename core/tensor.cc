// Names of dtypes and shapes for error messages, and the checks that tensor.h declares.
#include "core/tensor.h"

#include <algorithm>
#include <iterator>

namespace tfbs {
namespace {

constexpr const char* kDTypeNames[] = {"none",          "float32", "float16", "bfloat16", "int8",
                                       "float8_e4m3fn", "int32",   "int64",   "bool"};

}  // namespace

int64_t Product(const Shape& shape, int begin, int end) {
  // Unsigned, because the other sizes of an empty tensor may overflow before its zero is met.
  uint64_t product = 1;
  for (int i = begin; i < end; ++i) product *= shape[i];
  return static_cast<int64_t>(product);
}

std::string ToString(const Shape& shape) {
  std::string text = "[";
  for (size_t i = 0; i < shape.size(); ++i) {
    text += (i ? ", " : "") + (shape[i] < 0 ? "?" : std::to_string(shape[i]));
  }
  return text + "]";
}

const char* Name(DType dtype) { return kDTypeNames[static_cast<int>(dtype)]; }

DType DTypeFromName(std::string_view name) {
  const auto found = std::find(std::begin(kDTypeNames), std::end(kDTypeNames), name);
  return found == std::end(kDTypeNames) ? DType::kNone : static_cast<DType>(found - kDTypeNames);
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << Name(dtype); }

Status CheckFloat(const char* name, const Tensor& tensor) {
  const DType dtype = tensor.dtype;
  if (!tensor || dtype == DType::kFloat32 || dtype == DType::kFloat16 ||
      dtype == DType::kBFloat16) {
    return {};
  }
  return InvalidArgument(name, " must be float32, float16 or bfloat16, got ", dtype);
}

Status CheckDType(const char* name, const Tensor& tensor, DType expected) {
  if (!tensor || tensor.dtype == expected) return {};
  return InvalidArgument(name, " must be ", expected, ", got ", tensor.dtype);
}

Status CheckShape(const char* name, const Tensor& tensor, const Shape& expected) {
  const Shape& shape = tensor.shape;
  if (!tensor ||
      std::equal(shape.begin(), shape.end(), expected.begin(), expected.end(), Compatible)) {
    return {};
  }
  return InvalidArgument(name, " must have shape ", ToString(expected), ", got ", ToString(shape));
}

Status CheckLike(const char* name, const Tensor& tensor, DType dtype, const Shape& shape) {
  TFBS_RETURN_IF_ERROR(CheckDType(name, tensor, dtype));
  return CheckShape(name, tensor, shape);
}

Status CheckParameter(const char* name, const Tensor& tensor, DType data, const Shape& shape) {
  if (tensor && tensor.dtype != data && tensor.dtype != DType::kFloat32) {
    return InvalidArgument(name, " must be float32 or have the data's dtype, ", data, ", got ",
                           tensor.dtype);
  }
  return CheckShape(name, tensor, shape);
}

Status CheckFeatures(const char* name, const Tensor& tensor, int64_t size, const char* source) {
  if (!tensor || (tensor.rank() > 0 && Compatible(tensor.shape.back(), size))) return {};
  return InvalidArgument("the last axis of ", name, " must have size ", size, " (", source,
                         "), got shape ", ToString(tensor.shape));
}

}  // namespace tfbs
