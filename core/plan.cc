// The process-wide cache of decoded plans, and the reading of the header that all encodings share.
#include "core/plan.h"

#include <list>
#include <unordered_map>

namespace tfbs {
namespace {

// Least recently used plans go first. An op keeps its own plan alive, so eviction only costs time.
class PlanCache {
 public:
  std::shared_ptr<const Plan> Find(std::type_index type, std::string_view key) {
    std::lock_guard<std::mutex> lock(mutex_);
    return FindLocked(type, key);
  }

  // Returns the plan to use: another thread may have inserted its own in the meantime.
  std::shared_ptr<const Plan> Insert(std::type_index type, std::string_view key,
                                     std::shared_ptr<const Plan> plan) {
    std::lock_guard<std::mutex> lock(mutex_);
    if (auto other = FindLocked(type, key)) return other;
    entries_.push_front({type, std::string(key), plan, key.size() + plan->bytes()});
    indices_[type][entries_.front().key] = entries_.begin();
    return plan;
  }

  void Trim() {
    Entries evicted;  // freed after the lock, as a GPU table takes locks of its own
    std::lock_guard<std::mutex> lock(mutex_);
    // Summed afresh, since a back end may have added its tables to any plan.
    size_t kept = 0, bytes = 0;
    for (const Entry& entry : entries_) {
      bytes += entry.bytes + entry.plan->extension_bytes();
      if (kept == kMaxPlans || (kept > 0 && bytes > kMaxBytes)) break;
      ++kept;
    }
    while (entries_.size() > kept) {
      const Entry& oldest = entries_.back();
      indices_[oldest.type].erase(oldest.key);
      evicted.splice(evicted.end(), entries_, std::prev(entries_.end()));
    }
  }

 private:
  static constexpr size_t kMaxPlans = 2048;
  // Plans may hold 512 MB in all. Python's two caches take 64 MB of that, and what is left beyond
  // this bound allows for the allocator's gaps.
  static constexpr size_t kMaxBytes = size_t{384} << 20;

  struct Entry {
    std::type_index type;
    std::string key;
    std::shared_ptr<const Plan> plan;
    size_t bytes;
  };
  using Entries = std::list<Entry>;

  std::shared_ptr<const Plan> FindLocked(std::type_index type, std::string_view key) {
    const auto& index = indices_[type];
    const auto found = index.find(key);
    if (found == index.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->plan;
  }

  std::mutex mutex_;
  Entries entries_;
  std::map<std::type_index, std::unordered_map<std::string_view, Entries::iterator>> indices_;
};

PlanCache& Cache() {
  static auto* cache = new PlanCache;  // never freed: the driver may be gone at exit
  return *cache;
}

}  // namespace

void TrimPlanCache() { Cache().Trim(); }

Status WordReader::ReadHeader(const char* what, int32_t magic, int32_t version, int count,
                              std::vector<int32_t>& words) {
  if (!Read(2, words) || words[0] != magic) {
    return InvalidArgument("the ", what, " attribute is not an encoded ", what, " for this op");
  }
  if (words[1] < 1 || words[1] > version) {
    return InvalidArgument("the ", what, " has format version ", words[1],
                           ", and this release reads up to ", version, "; upgrade tf-blocksparse");
  }
  if (Read(count, words)) return {};
  return InvalidArgument("the ", what, " is damaged: its header is cut short");
}

Status LookUpPlan(std::type_index type, std::string_view key, const PlanDecoder& decode,
                  std::shared_ptr<const Plan>& plan) {
  plan = Cache().Find(type, key);
  if (plan) return {};
  TFBS_RETURN_IF_ERROR(decode(plan));
  plan = Cache().Insert(type, key, plan);
  TrimPlanCache();
  return {};
}

}  // namespace tfbs
