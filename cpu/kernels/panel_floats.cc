// Compiles the product by panels for float weights.
#include "cpu/kernels/float_format.h"

namespace tfbs::cpu::TFBS_ISA {

const PanelKernel kFloatPanels = KernelOf<Floats>();

}  // namespace tfbs::cpu::TFBS_ISA
