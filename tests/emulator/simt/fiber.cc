#include "tests/emulator/simt/fiber.h"

#if defined(__x86_64__)
constexpr int kFrameWords = 8, kReturnSlot = 6;
asm(R"(
  .pushsection .text
  .globl SwitchFiber
  .hidden SwitchFiber
SwitchFiber:
  .irp r, rbp, rbx, r12, r13, r14, r15
  push %\r
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp r, r15, r14, r13, r12, rbx, rbp
  pop %\r
  .endr
  ret
  .popsection)");
#elif defined(__aarch64__)
constexpr int kFrameWords = 20, kReturnSlot = 11;
asm(R"(
  .macro each_pair op
  \op x19, x20, [sp]
  \op x21, x22, [sp, 16]
  \op x23, x24, [sp, 32]
  \op x25, x26, [sp, 48]
  \op x27, x28, [sp, 64]
  \op x29, x30, [sp, 80]
  \op d8, d9, [sp, 96]
  \op d10, d11, [sp, 112]
  \op d12, d13, [sp, 128]
  \op d14, d15, [sp, 144]
  .endm
  .pushsection .text
  .balign 4
  .globl SwitchFiber
  .hidden SwitchFiber
SwitchFiber:
  sub sp, sp, 160
  each_pair stp
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  each_pair ldp
  add sp, sp, 160
  ret
  .popsection)");
#else
#error "The emulator runs on x86-64 and AArch64"
#endif

void* simt::MakeFiber(void* stack_top, void (*entry)()) {
  void** frame = static_cast<void**>(stack_top) - kFrameWords;
  frame[kReturnSlot] = reinterpret_cast<void*>(entry);
  return frame;
}
