// Splits PTX into words and punctuation. A word may hold dots, as in ld.global.f32 and %tid.x.
#ifndef TFBS_TESTS_EMULATOR_PTX_TOKENS_H_
#define TFBS_TESTS_EMULATOR_PTX_TOKENS_H_

#include <algorithm>
#include <cctype>
#include <string>
#include <string_view>

#include "tests/emulator/ptx/program.h"

namespace ptx {

class Tokens {
 public:
  Tokens(std::string_view text, size_t start)
      : text_(text), end_(start), line_(1 + std::count(text.begin(), text.begin() + start, '\n')) {
    Advance();
  }

  std::string_view Peek() const { return next_; }
  int line() const { return line_; }

  std::string_view Take() {
    const std::string_view token = next_;
    if (token.empty()) Refuse("the module ends inside a kernel");
    Advance();
    return token;
  }

  bool TakeIf(std::string_view token) {
    if (next_ != token) return false;
    Advance();
    return true;
  }

  void Expect(std::string_view token) {
    if (!TakeIf(token)) Refuse("expected " + std::string(token) + " before " + std::string(next_));
  }

  [[noreturn]] void Refuse(const std::string& why) const {
    throw Refusal("line " + std::to_string(line_) + ": " + why);
  }

 private:
  char At(size_t index) const { return index < text_.size() ? text_[index] : '\0'; }

  static bool IsInWord(unsigned char c) {
    return std::isalnum(c) || c == '_' || c == '.' || c == '%' || c == '$';
  }

  void SkipSpaceAndComments() {
    for (;; ++end_) {
      if (At(end_) == '/' && At(end_ + 1) == '/') {
        end_ = std::min(text_.find('\n', end_), text_.size());
      }
      if (!std::isspace(static_cast<unsigned char>(At(end_)))) return;
      line_ += At(end_) == '\n';
    }
  }

  void Advance() {
    SkipSpaceAndComments();
    const size_t begin = end_;
    while (IsInWord(At(end_))) {
      ++end_;
      if (At(end_) == ':' && At(end_ + 1) == ':') end_ += 2;  // as in shared::cta
    }
    if (end_ == begin && At(end_)) ++end_;
    next_ = text_.substr(begin, end_ - begin);
  }

  std::string_view text_, next_;
  size_t end_;
  int line_;
};

}  // namespace ptx

#endif  // TFBS_TESTS_EMULATOR_PTX_TOKENS_H_
