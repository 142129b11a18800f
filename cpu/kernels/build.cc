// Fills in the table of kernels for the instruction set that this file is being compiled for.
#include "cpu/kernels/build.h"

#include "cpu/kernels/tile.h"

#define TFBS_QUOTE(text) #text
#define TFBS_NAME_OF(isa) TFBS_QUOTE(isa)
#define TFBS_ADDRESS(name, Job) name,

namespace tfbs::cpu::TFBS_ISA {

extern const Build kBuild = {
    TFBS_NAME_OF(TFBS_ISA), kLanes,  kTileLanes,   kHasPairs,
    &kFloatPanels,          &kSlabs, &kInt8Panels, TFBS_CPU_KERNELS(TFBS_ADDRESS)};

}  // namespace tfbs::cpu::TFBS_ISA
