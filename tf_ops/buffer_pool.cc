#include "tf_ops/buffer_pool.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <unordered_map>

namespace tfbs::tf_ops {
namespace {

constexpr int64_t kSmallestPooled = 128 << 10;  // malloc keeps smaller buffers itself
constexpr int64_t kMostIdleBytes = 256 << 20;

class BufferPool final : public tensorflow::Allocator {
 public:
  std::string Name() override { return "tf_blocksparse_cpu"; }

  // The buffer that was freed last is the likeliest to be in a cache.
  void* AllocateRaw(size_t, size_t bytes) override {
    std::lock_guard<std::mutex> lock(mutex_);
    const auto fits = [bytes](const Buffer& idle) {
      return bytes <= idle.bytes && idle.bytes <= 2 * bytes;
    };
    Buffer buffer{nullptr, bytes};
    if (const auto found = std::find_if(idle_.begin(), idle_.end(), fits); found != idle_.end()) {
      buffer = *found;
      idle_bytes_ -= buffer.bytes;
      idle_.erase(found);
    } else {
      buffer.data = source_->AllocateRaw(kAllocatorAlignment, bytes);
    }
    if (buffer.data) in_use_[buffer.data] = buffer.bytes;
    return buffer.data;
  }

  void DeallocateRaw(void* data) override {
    std::lock_guard<std::mutex> lock(mutex_);
    idle_.push_front({data, in_use_.extract(data).mapped()});
    idle_bytes_ += idle_.front().bytes;
    for (; idle_bytes_ > kMostIdleBytes; idle_.pop_back()) {
      idle_bytes_ -= idle_.back().bytes;
      source_->DeallocateRaw(idle_.back().data);
    }
  }

  tensorflow::AllocatorMemoryType GetMemoryType() const override {
    return source_->GetMemoryType();
  }

 private:
  struct Buffer {
    void* data;
    size_t bytes;
  };

  tensorflow::Allocator* const source_ = tensorflow::cpu_allocator_base();
  std::mutex mutex_;
  std::list<Buffer> idle_;  // the newest first
  std::unordered_map<void*, size_t> in_use_;
  int64_t idle_bytes_ = 0;
};

}  // namespace

tensorflow::Allocator* BufferPoolFor(tensorflow::Allocator* own, int64_t bytes) {
  static auto* const pool = new BufferPool;  // Tensors may outlive static objects.
  const bool pays = bytes >= kSmallestPooled && bytes <= kMostIdleBytes && own->Name() == "cpu";
  return pays ? pool : nullptr;
}

}  // namespace tfbs::tf_ops
