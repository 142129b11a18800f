// The builds of the kernels that this machine can run.
#ifndef TFBS_CPU_BUILDS_H_
#define TFBS_CPU_BUILDS_H_

#include <vector>

#include "core/status.h"
#include "cpu/kernels/build.h"

namespace tfbs::cpu {

// Best first.
const std::vector<const Build*>& SupportedBuilds();
Status ActiveBuild(const Build*& build);

// The build for work that has only `size` elements to put side by side in a vector.
const Build& BuildForLanes(const Build& build, int64_t size);

}  // namespace tfbs::cpu

#endif  // TFBS_CPU_BUILDS_H_
