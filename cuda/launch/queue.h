#ifndef TFBS_CUDA_LAUNCH_QUEUE_H_
#define TFBS_CUDA_LAUNCH_QUEUE_H_

#include <string>

#include "core/types.h"
#include "cuda/backend.h"
#include "cuda/driver/context.h"
#include "cuda/driver/table.h"

namespace tfbs::cuda {

// Grids have one axis, which is the only one that goes past 65535.
struct LaunchConfig {
  std::string kernel;
  int64_t blocks;
  int threads;
  int64_t shared_bytes = 0;
};

// Puts one op's work on its stream.
class Queue {
 public:
  Queue(Context& context, const Stream& stream);

  const Device& device() const { return device_; }
  bool allow_tf32() const { return stream_.allow_tf32; }

  // An empty grid does nothing.
  template <class Parameters>
  Status Launch(const LaunchConfig& config, const Parameters& parameters) const {
    return Launch(config, &parameters, sizeof(parameters));
  }

  // Sets the elements to zero; an absent array has none.
  Status Clear(const Output& array, int64_t elements) const;

  Status Upload(const Table& table, const void*& address) const;
  // After the op's last launch.
  Status Finish() const;

 private:
  Status Launch(const LaunchConfig& config, const void* parameters, size_t bytes) const;

  Context& context_;
  Stream stream_;
  Device device_;
  mutable std::vector<const Table*> tables_;
};

// Work is split for a GPU of about an H100's size, because workspace is sized without one at hand.
inline constexpr int kNominalMultiprocessors = 132;

// "f32", "f16" or "bf16", as in the kernels' names.
const char* Suffix(DType dtype);
// The same for kernels that multiply tiles, which also have "tf32" and "bf16fma".
const char* Arithmetic(DType dtype, const Device& device, bool allow_tf32);

// Whether 16-byte accesses can be used from each of these addresses on.
template <class... Arrays>
bool Aligned(const Arrays&... arrays) {
  return ((reinterpret_cast<uintptr_t>(arrays.data) % 16 == 0) && ...);
}

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_LAUNCH_QUEUE_H_
