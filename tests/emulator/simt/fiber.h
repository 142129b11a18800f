// A bare switch of stacks. swapcontext also saves the signal mask, and is 20 times slower.
#ifndef TFBS_TESTS_EMULATOR_SIMT_FIBER_H_
#define TFBS_TESTS_EMULATOR_SIMT_FIBER_H_

namespace simt {

// A suspended fiber is its stack pointer. `entry` must not return.
void* MakeFiber(void* stack_top, void (*entry)());
extern "C" void SwitchFiber(void** suspended, void* resumed);

}  // namespace simt

#endif  // TFBS_TESTS_EMULATOR_SIMT_FIBER_H_
