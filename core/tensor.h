// Tensors as the op descriptions see them, and the checks that they share.
#ifndef TFBS_CORE_TENSOR_H_
#define TFBS_CORE_TENSOR_H_

#include <ostream>
#include <string_view>
#include <vector>

#include "core/status.h"
#include "core/types.h"

namespace tfbs {

// A negative size is unknown. Inference copies sizes from inputs to outputs, so a caller that
// numbers its unknown sizes -2, -3, ... learns where each one ends up; -1 is a new unknown.
using Shape = std::vector<int64_t>;
inline constexpr int64_t kUnknownSize = -1;

// The product of the sizes in [begin, end), all of which must be known.
int64_t Product(const Shape& shape, int begin, int end);
std::string ToString(const Shape& shape);

// NumPy's name for the dtype, and the way back; kNone for a name that no op takes.
const char* Name(DType dtype);
DType DTypeFromName(std::string_view name);
std::ostream& operator<<(std::ostream& out, DType dtype);

struct Tensor {
  DType dtype = DType::kNone;
  Shape shape;
  void* data = nullptr;

  explicit operator bool() const { return dtype != DType::kNone; }
  int rank() const { return static_cast<int>(shape.size()); }
  int64_t size() const { return Product(shape, 0, rank()); }
  // The number of rows along the last axis.
  int64_t rows() const { return Product(shape, 0, rank() - 1); }
  Input in() const { return {data, dtype}; }
  Output out() const { return {data, dtype}; }
};
using Tensors = std::vector<Tensor>;

// A tensor of the same dtype and shape, without data; absent if the model is.
inline Tensor Like(const Tensor& model) { return {model.dtype, model.shape}; }

inline bool Compatible(int64_t a, int64_t b) { return a < 0 || b < 0 || a == b; }

// An absent tensor passes each of these.
Status CheckFloat(const char* name, const Tensor& tensor);
Status CheckDType(const char* name, const Tensor& tensor, DType expected);
Status CheckShape(const char* name, const Tensor& tensor, const Shape& expected);
Status CheckLike(const char* name, const Tensor& tensor, DType dtype, const Shape& shape);
// The tensor has this shape, and is float32 or of the data's dtype.
Status CheckParameter(const char* name, const Tensor& tensor, DType data, const Shape& shape);
// The last axis has the size that `source` (such as "the layout's inputs") gives.
Status CheckFeatures(const char* name, const Tensor& tensor, int64_t size, const char* source);

}  // namespace tfbs

#endif  // TFBS_CORE_TENSOR_H_
