#ifndef TFBS_CUDA_DRIVER_TABLE_H_
#define TFBS_CUDA_DRIVER_TABLE_H_

#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "core/types.h"
#include "cuda/driver/context.h"

namespace tfbs::cuda {

// The arrays of a plan in one allocation, which reaches each context once.
class Table {
 public:
  template <class T>
  struct Part {
    size_t offset = 0;
    int64_t size = 0;

    const T* In(const void* table) const {
      return reinterpret_cast<const T*>(static_cast<const char*>(table) + offset);
    }
  };

  Table() = default;
  Table(const Table&) = delete;
  ~Table();

  template <class T>
  Part<T> Append(const std::vector<T>& values) {
    const size_t offset = bytes_.size(), size = values.size() * sizeof(T);
    bytes_.resize(offset + RoundUp(size + 1, 16));
    if (size > 0) std::memcpy(&bytes_[offset], values.data(), size);
    return {offset, static_cast<int64_t>(values.size())};
  }

  size_t bytes() const { return bytes_.capacity(); }

  // Its address in the current context. The first call waits for the copy, because the next one
  // may come on another stream.
  Status Get(Context& context, const void*& address) const;
  // Keeps the copy until the work that the stream has so far is done.
  Status NoteUse(Context& context, Handle stream) const;

 private:
  std::vector<char> bytes_;
  mutable std::mutex mutex_;
  mutable std::map<Context*, DeviceCopy> copies_;
};

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_DRIVER_TABLE_H_
