// Panels of int8. Builds that differ only in their dot product compile this file alone.
#include "cpu/kernels/int8_runs.h"

#if defined(__AVX2__) && !defined(TFBS_HAS_DOT4)
#include "cpu/kernels/int8_quads.h"
#define TFBS_FOR_FLOAT_ROWS Quads
#else
#define TFBS_FOR_FLOAT_ROWS Runs8
#endif

namespace tfbs::cpu::TFBS_ISA {

const Int8Kernels kInt8Panels = {KernelOf<TFBS_FOR_FLOAT_ROWS>(), KernelOf<Runs8>()};

}  // namespace tfbs::cpu::TFBS_ISA
