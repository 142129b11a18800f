// A plan is a layout or a mask that has been decoded from an op's attribute and checked, with the
// tables that kernels walk. This is what all plans share: the decoding, a bounded cache, and a
// place for each back end's own tables.
#ifndef TFBS_CORE_PLAN_H_
#define TFBS_CORE_PLAN_H_

#include <atomic>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <typeindex>
#include <vector>

#include "core/status.h"

namespace tfbs {

// The cache goes by the digest if there is one, so that a call need not read a large plan.
struct EncodedPlan {
  std::string_view bytes, digest;
};

// Drops the least recently used plans until the cache is within its bounds.
void TrimPlanCache();

class Plan {
 public:
  virtual ~Plan() = default;

  // A back end's own tables for this plan, built as T(plan) on first use and kept with the plan.
  // T::bytes() is their size.
  template <class T, class Derived>
  static const T& Extension(const Derived& plan) {
    std::lock_guard<std::recursive_mutex> lock(plan.mutex_);
    std::shared_ptr<const void>& slot = plan.extensions_[typeid(T)];
    if (!slot) {
      const auto tables = std::make_shared<const T>(plan);
      slot = tables;
      plan.extension_bytes_ += tables->bytes();
      TrimPlanCache();
    }
    return *static_cast<const T*>(slot.get());
  }

  // The approximate size of the tables, which bounds the cache.
  virtual size_t bytes() const = 0;
  size_t extension_bytes() const { return extension_bytes_; }

 private:
  mutable std::recursive_mutex mutex_;
  mutable std::map<std::type_index, std::shared_ptr<const void>> extensions_;
  mutable std::atomic<size_t> extension_bytes_ = 0;
};

using PlanDecoder = std::function<Status(std::shared_ptr<const Plan>&)>;
Status LookUpPlan(std::type_index type, std::string_view key, const PlanDecoder& decode,
                  std::shared_ptr<const Plan>& plan);

// The plan for these bytes, from the cache or from `Status T::Decode(std::string_view)`.
template <class T>
Status GetPlan(EncodedPlan encoded, std::shared_ptr<const T>& plan) {
  const auto decode = [encoded](std::shared_ptr<const Plan>& decoded) {
    auto fresh = std::make_shared<T>();
    decoded = fresh;
    return fresh->Decode(encoded.bytes);
  };
  std::shared_ptr<const Plan> found;
  const std::string_view key = encoded.digest.empty() ? encoded.bytes : encoded.digest;
  TFBS_RETURN_IF_ERROR(LookUpPlan(typeid(T), key, decode, found));
  plan = std::static_pointer_cast<const T>(found);
  return {};
}

// Reads the little-endian int32 words that plan attributes are made of.
class WordReader {
 public:
  explicit WordReader(std::string_view bytes) : bytes_(bytes) {}

  bool done() const { return bytes_.empty(); }

  // False, before anything is allocated, if fewer words are left.
  bool Read(int64_t count, std::vector<int32_t>& words) {
    if (count < 0 || static_cast<uint64_t>(count) > bytes_.size() / 4) return false;
    words.resize(count);
    if (count > 0) std::memcpy(words.data(), bytes_.data(), count * 4);
    bytes_.remove_prefix(count * 4);
    return true;
  }

  // Checks the magic word and that the version is at most this one, and reads the `count` words
  // after them.
  Status ReadHeader(const char* what, int32_t magic, int32_t version, int count,
                    std::vector<int32_t>& words);

 private:
  std::string_view bytes_;
};

}  // namespace tfbs

#endif  // TFBS_CORE_PLAN_H_
