#include "cuda/driver/images.h"

#include <cstdlib>
#include <cstring>
#include <utility>

namespace tfbs::cuda {

int Image::capability() const { return std::atoi(std::strchr(target, '_') + 1); }

const Image* FindImage(std::string_view module, int capability) {
  const auto merit = [](const Image& image) {
    return std::pair(!image.is_ptx(), image.capability());
  };
  const Image* best = nullptr;
  for (const Image& image : EmbeddedImages()) {
    // A cubin runs on later chips of its own generation; PTX runs on all later chips.
    const bool runs = image.capability() <= capability &&
                      (image.is_ptx() || image.capability() / 10 == capability / 10);
    if (module == image.module && runs && (!best || merit(image) > merit(*best))) best = &image;
  }
  return best;
}

}  // namespace tfbs::cuda
