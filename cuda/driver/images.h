// The compiled device code that the build embeds.
#ifndef TFBS_CUDA_DRIVER_IMAGES_H_
#define TFBS_CUDA_DRIVER_IMAGES_H_

#include <cstddef>
#include <string_view>
#include <vector>

namespace tfbs::cuda {

struct Image {
  const char* module;  // the stem of its source file
  const char* target;  // "sm_90" for a cubin, "compute_90" for PTX
  const char* begin;
  const char* end;

  size_t size() const { return end - begin; }
  bool is_ptx() const { return target[0] == 'c'; }
  int capability() const;
};

const std::vector<Image>& EmbeddedImages();

// The best image of a module for a compute capability such as 86, or null if none can run there.
const Image* FindImage(std::string_view module, int capability);

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_DRIVER_IMAGES_H_
