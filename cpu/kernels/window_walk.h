// Moves the window of a convolution or a pooling over a batch of images.
#ifndef TFBS_CPU_KERNELS_WINDOW_WALK_H_
#define TFBS_CPU_KERNELS_WINDOW_WALK_H_

#include "cpu/kernels/window_jobs.h"
#include "cpu/simd/simd.h"

namespace tfbs::cpu::TFBS_ISA {

// Goes through the output positions of all images in order, and tells what their taps read.
class WindowWalk {
 public:
  static constexpr int64_t kOutside = -1;

  TFBS_INLINE WindowWalk(const ImageWindow& window, int64_t first)
      : axes_(window.geometry.axes), shifts_(window.shifts), taps_(window.geometry.taps()) {
    for (int d = 2; d >= 0; --d) {
      at_[d] = first % axes_[d].output;
      first /= axes_[d].output;
      room_[d] = Max<int64_t>(axes_[d].input - axes_[d].extent() + 1, 0);
    }
    image_ = first;
    StartLine();
  }

  TFBS_INLINE int64_t image() const { return image_; }

  // A line is the positions that differ only on the last axis.
  TFBS_INLINE int64_t LeftInLine() const { return axes_[2].output - at_[2]; }
  // Where the first tap reads on that axis.
  TFBS_INLINE int64_t start() const { return start_; }

  TFBS_INLINE void Next() {
    start_ += axes_[2].stride;
    if (TFBS_MOSTLY(++at_[2] < axes_[2].output)) return;
    int d = 2;
    while (d >= 0 && at_[d] == axes_[d].output) {
      at_[d--] = 0;
      d >= 0 ? ++at_[d] : ++image_;
    }
    StartLine();
  }

  // Whether every tap lies in the image.
  TFBS_INLINE bool IsInside() const { return is_line_inside_ && start_ >= 0 && start_ < room_[2]; }
  // The same of this position and the next ones, which then lie on one line.
  TFBS_INLINE bool AreInside(int count) const {
    return IsInside() && start_ + (count - int64_t{1}) * axes_[2].stride < room_[2];
  }
  // What a tap reads, if the window is inside.
  TFBS_INLINE int64_t Position(int64_t tap) const { return line_ + start_ + shifts_[tap]; }

  // Calls visit(tap, position in the image or kOutside) for each tap.
  template <class Visit>
  TFBS_INLINE void ForTaps(Visit visit) const {
    if (IsInside()) {
      for (int64_t tap = 0; tap < taps_; ++tap) visit(tap, Position(tap));
      return;
    }
    int64_t tap = 0;
    for (int i = 0; i < axes_[0].taps; ++i) {
      for (int j = 0; j < axes_[1].taps; ++j) {
        const bool has_line = Has(0, i) && Has(1, j);
        for (int k = 0; k < axes_[2].taps; ++k, ++tap) {
          visit(tap, has_line && Has(2, k) ? Position(tap) : kOutside);
        }
      }
    }
  }

  // Calls visit(tap, position) for the first tap of each line of taps whose line is in the image.
  // That tap itself may be outside.
  template <class Visit>
  TFBS_INLINE void ForLines(Visit visit) const {
    int64_t tap = 0;
    for (int i = 0; i < axes_[0].taps; ++i) {
      for (int j = 0; j < axes_[1].taps; ++j, tap += axes_[2].taps) {
        if (is_line_inside_ || (Has(0, i) && Has(1, j))) visit(tap, Position(tap));
      }
    }
  }

 private:
  TFBS_INLINE int64_t Start(int d) const { return at_[d] * axes_[d].stride - axes_[d].pad; }

  TFBS_INLINE bool Has(int d, int64_t tap) const {
    const int64_t place = Start(d) + tap * axes_[d].dilation;
    return place >= 0 && place < axes_[d].input;
  }

  TFBS_INLINE void StartLine() {
    line_ = (Start(0) * axes_[1].input + Start(1)) * axes_[2].input;
    start_ = Start(2);
    is_line_inside_ = Start(0) >= 0 && Start(0) < room_[0] && Start(1) >= 0 && Start(1) < room_[1];
  }

  const ConvAxis* axes_;
  const int64_t* shifts_;
  int64_t taps_, image_, at_[3];
  int64_t room_[3];  // the number of places where a window fits
  int64_t line_, start_;
  bool is_line_inside_;
};

// Fills a table of [taps, kRows] with what each tap of the walk's next `count` positions reads. A
// position of `images` has `size` elements, and one outside them reads `zeros`.
template <int kRows, class T>
TFBS_INLINE void PointAtTaps(const ImageWindow& window, WindowWalk& walk, int count,
                             const T* images, int64_t size, const T* zeros, const T** table) {
  const int64_t image_size = window.geometry.Volume(&ConvAxis::input) * size;
  if (walk.AreInside(count)) {
    const T* const image = images + walk.image() * image_size;
    const int64_t step = window.geometry.axes[2].stride * size, taps = window.geometry.taps();
    for (int64_t tap = 0; tap < taps; ++tap) {
      const T* const first = image + walk.Position(tap) * size;
      for (int row = 0; row < count; ++row) table[tap * kRows + row] = first + row * step;
    }
    for (int row = 0; row < count; ++row) walk.Next();
    return;
  }
  for (int row = 0; row < count; ++row, walk.Next()) {
    const T* const image = images + walk.image() * image_size;
    walk.ForTaps([&](int64_t tap, int64_t position) {
      table[tap * kRows + row] = position == WindowWalk::kOutside ? zeros : image + position * size;
    });
  }
}

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_WINDOW_WALK_H_
