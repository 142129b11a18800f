// The strips of a layout or of channel groups, which convolution and l2_normalize work on.
#ifndef TFBS_CPU_LAUNCH_STRIP_TABLES_H_
#define TFBS_CPU_LAUNCH_STRIP_TABLES_H_

#include "core/conv_args.h"
#include "cpu/kernels/strips.h"

namespace tfbs::cpu {

// Built on first use, and kept with the plan.
const Strips& StripsOf(const Connections& connections, bool transpose);

}  // namespace tfbs::cpu

#endif  // TFBS_CPU_LAUNCH_STRIP_TABLES_H_
