#include "cpu/kernels/activation.h"
#include "cpu/kernels/band.h"
#include "cpu/kernels/build.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

template <class T, class Band>
TFBS_LOOP void EpilogueGradBand(const EpilogueGradArgs args, const Band band,
                                const FeatureSums& sums) {
  const auto body = [=](auto at) {
    Vec dz = at.Get(args.dy.as<const T>());
    if (args.dz) {
      dz = ActivationGrad(args.activation, at.Get(args.saved.as<const T>()), dz);
      at.Set(args.dz.as<T>(), dz);
    }
    at.AddToFeature(0, dz);
  };
  band.Map([&](auto) { return body; }, sums);
}

}  // namespace

void EpilogueGrad(const EpilogueGradJob& job, int64_t task, int) {
  const FeatureSums sums(job.partials, task);
  WithType(job.args.dy.dtype, [&](auto type) {
    ForBands(job.grid, task,
             [&](const auto& band) { EpilogueGradBand<decltype(type)>(job.args, band, sums); });
  });
}

}  // namespace tfbs::cpu::TFBS_ISA
