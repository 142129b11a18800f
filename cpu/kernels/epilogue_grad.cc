// The gradient of a bias and an activation, as one sweep (sweep.h) that writes dz and sums it by
// feature.
#include "cpu/kernels/activation.h"
#include "cpu/kernels/build.h"
#include "cpu/kernels/sweep.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

template <class T, class Tile>
TFBS_LOOP void EpilogueGradTile(const EpilogueGradArgs args, const Tile tile,
                                const FeatureSums& sums) {
  const auto body = [=](auto at) {
    Vec dz = at.Get(args.dy.as<const T>());
    if (args.dz) {
      dz = ActivationGrad(args.activation, at.Get(args.saved.as<const T>()), dz);
      at.Set(args.dz.as<T>(), dz);
    }
    at.AddToFeature(0, dz);
  };
  tile.Map([&](auto) { return body; }, sums);
}

}  // namespace

void EpilogueGrad(const EpilogueGradJob& job, int64_t task, int) {
  const FeatureSums sums(job.partials, task);
  WithType(job.args.dy.dtype, [&](auto type) {
    ForTiles(job.grid, task,
             [&](const auto& tile) { EpilogueGradTile<decltype(type)>(job.args, tile, sums); });
  });
}

}  // namespace tfbs::cpu::TFBS_ISA
