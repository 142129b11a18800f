// Normalises the weights of each output feature or, given dy, computes the gradient of that.
//
// A task owns one strip of outputs, with the lanes along them. It reads the strip's weights twice:
// first to sum their squares, and then to write the result.
#include "cpu/kernels/build.h"
#include "cpu/kernels/matrix_view.h"

namespace tfbs::cpu::TFBS_ISA {

void L2Normalize(const L2NormalizeJob& job, int64_t task, int) {
  constexpr int64_t kSide = Strips::kSide, kVectors = kSide / kLanes;
  const Strips::Strip& strip = job.strips.strips[task];
  const int64_t vectors = CeilDiv(strip.outputs.count, kLanes);
  Vec w[kSide][kVectors], dy[kSide][kVectors];
  const auto floats = [](auto& array) { return reinterpret_cast<float*>(array); };
  // Calls visit(view) for each tap of each piece, with its values in w and dy.
  const auto for_pieces = [&](auto visit) {
    for (int64_t tap = 0; tap < job.taps; ++tap) {
      for (int64_t i = strip.begin; i < strip.end; ++i) {
        const MatrixView view = TapWeights(job.strips, job.strips.pieces[i], tap);
        Gather(job.weights, view, floats(w), kSide);
        if (job.dy) Gather(job.dy, view, floats(dy), kSide);
        visit(view);
      }
    }
  };

  Vec squares[kVectors] = {}, dot[kVectors] = {};
  for_pieces([&](const MatrixView& view) {
    for (int64_t v = 0; v < vectors; ++v) {
      Vec piece_squares{}, piece_dot{};
      for (int64_t row = 0; row < view.rows; ++row) {
        piece_squares = Fma(w[row][v], w[row][v], piece_squares);
        if (job.dy) piece_dot = Fma(w[row][v], dy[row][v], piece_dot);
      }
      squares[v] += piece_squares;
      dot[v] += piece_dot;
    }
  });

  const MatrixView features{0, 1, 0, strip.outputs, 1};
  // The gradient is (dy - along * w) * scale: the part of dy along w changes only the norm.
  Vec scale[kVectors], dgain[kVectors], along[kVectors];
  if (job.gain) Gather(job.gain, features, floats(scale), 0);
  for (int64_t v = 0; v < vectors; ++v) {
    const Ints clamped = squares[v] < job.epsilon;
    const Vec inverse = 1.0f / Sqrt(clamped ? Splat(job.epsilon) : squares[v]);
    scale[v] = job.gain ? scale[v] * inverse : inverse;
    dgain[v] = dot[v] == 0.0f ? Vec{} : dot[v] * inverse;
    along[v] = clamped ? Vec{} : dgain[v] * inverse;
  }
  if (job.dgain) Scatter(floats(dgain), 0, job.dgain, features, false);

  for_pieces([&](const MatrixView& view) {
    for (int64_t row = 0; row < view.rows; ++row) {
      for (int64_t v = 0; v < vectors; ++v) {
        w[row][v] = (job.dy ? Fma(w[row][v], -along[v], dy[row][v]) : w[row][v]) * scale[v];
      }
    }
    Scatter(floats(w), kSide, job.result, view, false);
  });
}

}  // namespace tfbs::cpu::TFBS_ISA
