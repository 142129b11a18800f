// Errors as return values. core/ cannot use TensorFlow's status, since it does not depend on it.
#ifndef TFBS_CORE_STATUS_H_
#define TFBS_CORE_STATUS_H_

#include <cstdint>
#include <sstream>
#include <string>
#include <utility>

namespace tfbs {

class [[nodiscard]] Status {
 public:
  enum class Code { kOk, kInvalidArgument, kUnimplemented, kResourceExhausted, kInternal };

  Status() = default;
  Status(Code code, std::string message) : code_(code), message_(std::move(message)) {}

  bool ok() const { return code_ == Code::kOk; }
  Code code() const { return code_; }
  const std::string& message() const { return message_; }

  // The same error, with what was being done in front.
  Status In(const std::string& context) const {
    return ok() ? *this : Status(code_, context + ": " + message_);
  }

 private:
  Code code_ = Code::kOk;
  std::string message_;
};

template <class... Parts>
std::string Concat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

template <class... Parts>
Status InvalidArgument(const Parts&... parts) {
  return {Status::Code::kInvalidArgument, Concat(parts...)};
}

template <class... Parts>
Status Unimplemented(const Parts&... parts) {
  return {Status::Code::kUnimplemented, Concat(parts...)};
}

template <class... Parts>
Status Internal(const Parts&... parts) {
  return {Status::Code::kInternal, Concat(parts...)};
}

inline Status CheckRange(const char* what, int64_t value, int64_t low, int64_t high) {
  if (value >= low && value <= high) return {};
  return InvalidArgument(what, " must be from ", low, " to ", high, ", got ", value);
}

}  // namespace tfbs

#define TFBS_RETURN_IF_ERROR(expression)       \
  do {                                         \
    ::tfbs::Status tfbs_status = (expression); \
    if (!tfbs_status.ok()) return tfbs_status; \
  } while (false)

#endif  // TFBS_CORE_STATUS_H_
