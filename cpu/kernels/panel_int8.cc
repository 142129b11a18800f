// Chooses this build's int8 weight formats. A build that differs from another only in its
// instruction for dot products compiles this file alone.
#include "cpu/kernels/int8_groups.h"

#if defined(TFBS_HAS_DOT4) && TFBS_LANES == 16
#include "cpu/kernels/int8_direct.h"
#include "cpu/kernels/int8_row_lanes.h"
#define TFBS_DIRECT kDirectInt8
#define TFBS_FOR_FLOAT_ROWS RowLanesInt8
#define TFBS_FOR_INT8_ROWS RowLanesInt8
#elif defined(__AVX2__) && !defined(TFBS_HAS_DOT4)
#include "cpu/kernels/int8_quads.h"
#define TFBS_FOR_FLOAT_ROWS QuadInt8
#define TFBS_FOR_INT8_ROWS GroupedInt8
#else
#define TFBS_FOR_FLOAT_ROWS GroupedInt8
#define TFBS_FOR_INT8_ROWS GroupedInt8
#endif
#ifndef TFBS_DIRECT
#define TFBS_DIRECT nullptr
#endif

namespace tfbs::cpu::TFBS_ISA {

const Int8Kernels kInt8Panels = {KernelOf<TFBS_FOR_FLOAT_ROWS>(), KernelOf<TFBS_FOR_INT8_ROWS>(),
                                 TFBS_DIRECT};

}  // namespace tfbs::cpu::TFBS_ISA
