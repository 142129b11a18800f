#include "cuda/driver/images.h"

#include <cstdlib>
#include <cstring>
#include <utility>

namespace tfbs::cuda {
namespace {

bool IsTegra(int capability) {
  return capability == 87 || capability == 88 || capability == 101 || capability == 110;
}

}  // namespace

int Image::capability() const { return std::atoi(std::strchr(target, '_') + 1); }

const Image* FindImage(std::string_view module, int capability) {
  const auto merit = [](const Image& image) {
    return std::pair(!image.is_ptx(), image.capability());
  };
  const Image* best = nullptr;
  for (const Image& image : EmbeddedImages()) {
    // PTX runs on all later chips, and a cubin on those of its generation that are not Tegras.
    const bool is_kin = image.capability() / 10 == capability / 10 && !IsTegra(capability) &&
                        !IsTegra(image.capability());
    const bool runs = image.capability() == capability ||
                      (image.capability() < capability && (image.is_ptx() || is_kin));
    if (module == image.module && runs && (!best || merit(image) > merit(*best))) best = &image;
  }
  return best;
}

}  // namespace tfbs::cuda
