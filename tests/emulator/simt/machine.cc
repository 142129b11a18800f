#include "tests/emulator/simt/machine.h"

#include <pthread.h>

#include <algorithm>
#include <csetjmp>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "tests/emulator/simt/fiber.h"
#include "tests/emulator/simt/memory.h"

namespace simt {

Current current;

namespace {

constexpr size_t kStackBytes = 128 * 1024;

enum class State { kReady, kConverging, kAtBarrier, kDone };

struct Thread {
  void* fiber;
  State state;
  Execute execute;
  void* operands;
  int size;
  uint32_t mask;
  int groups;
  std::vector<std::pair<int, Deferred>> deferred;  // with its group
  int held_groups;
  std::map<float*, std::pair<int, std::vector<float>>> held;  // likewise
};

const Launch* launch;
pthread_t host;
Thread threads[kMaxThreads];
void* scheduler;
int queue[kWarp], queued;  // the lanes that run before the scheduler does, from the last down
sigjmp_buf abandon;
struct sigaction usual_action;
char fault[512];

std::map<std::string, const Kernel*>& Registry() {
  static std::map<std::string, const Kernel*> kernels;
  return kernels;
}

int InOrder(int i, int count) { return launch->reverse ? count - 1 - i : i; }

// Lanes hand over to each other, which halves the switches and keeps their returns predictable.
void RunNext(void** suspended) {
  if (queued == 0) return SwitchFiber(suspended, scheduler);
  current.thread.x = queue[--queued];
  SwitchFiber(suspended, threads[current.thread.x].fiber);
}

Thread& Self() { return threads[current.thread.x]; }

void Suspend(State state) {
  Self().state = state;
  RunNext(&Self().fiber);
}

void ThreadMain() {
  launch->kernel->body(launch->parameters);
  Suspend(State::kDone);
}

// Executes the instruction that this thread waits at, if all its partners have come.
void TryToIssue(int index) {
  const Thread& leader = threads[index];
  const int size = leader.size, first = index / size * size;
  void* operands[kWarpgroup];
  for (int i = 0; i < size; ++i) {
    const Thread& partner = threads[first + i];
    const bool named = leader.mask >> i % kWarp & 1;
    const bool alive = first + i < int(launch->threads) && partner.state != State::kDone;
    operands[i] = named && alive ? partner.operands : nullptr;
    if (operands[i] && (partner.state != State::kConverging || partner.execute != leader.execute ||
                        partner.mask != leader.mask)) {
      return;
    }
  }
  leader.execute(operands);
  for (int i = 0; i < size; ++i) {
    if (operands[i]) threads[first + i].state = State::kReady;
  }
}

// Returns whether any lane could run.
bool StepWarp(int warp) {
  const int first = warp * kWarp, lanes = std::min<int>(kWarp, launch->threads - first);
  for (int i = lanes - 1; i >= 0; --i) {
    const int index = first + InOrder(i, lanes);
    if (threads[index].state == State::kReady) queue[queued++] = index;
  }
  if (queued == 0) return false;
  RunNext(&scheduler);
  for (int index = first; index < first + lanes; ++index) {
    if (threads[index].state == State::kConverging) TryToIssue(index);
  }
  return true;
}

// Returns whether any thread is left.
bool ReleaseBarrier() {
  bool released = false;
  for (unsigned i = 0; i < launch->threads; ++i) {
    current.thread.x = i;
    if (Self().state == State::kConverging) Fault("deadlock: the lanes of a warp have diverged");
    if (Self().state == State::kAtBarrier) Self().state = State::kReady, released = true;
  }
  return released;
}

void RunBlock(const GuardedMemory& shared) {
  static std::deque<GuardedMemory> stacks;
  shared.Poison();
  for (unsigned i = 0; i < launch->threads; ++i) {
    if (i == stacks.size()) stacks.emplace_back(kStackBytes, 64);
    // Staggered, or the tops of all stacks would share a few cache sets.
    threads[i].fiber = MakeFiber(stacks[i].data() + kStackBytes - i % 64 * 576, ThreadMain);
    threads[i].state = State::kReady;
    threads[i].deferred.clear();
    threads[i].held.clear();
  }
  const int warps = (launch->threads + kWarp - 1) / kWarp;
  for (bool moved = true; moved || ReleaseBarrier();) {
    moved = false;
    for (int i = 0; i < warps; ++i) {
      while (StepWarp(InOrder(i, warps))) moved = true;
    }
  }
  if (!shared.MarginsHoldPoison()) Fault("a write outside shared memory");
}

void OnSignal(int signal, siginfo_t* info, void*) {
  if (pthread_equal(pthread_self(), host)) Fault("illegal address %p", info->si_addr);
  sigaction(signal, &usual_action, nullptr);  // not a kernel's, so let it happen again
}

}  // namespace

Kernel::Kernel(const char* name, int max_threads, void (*body)(const void*))
    : name(name), max_threads(max_threads), body(body) {
  Registry()[name] = this;
}

const Kernel* Kernel::Find(const char* name) {
  const auto found = Registry().find(name);
  return found == Registry().end() ? nullptr : found->second;
}

const char* Run(const Launch& requested) {
  const GuardedMemory shared(requested.shared_bytes, 128);
  launch = &requested, host = pthread_self(), queued = 0, fault[0] = 0;
  current = {{},
             {},
             {launch->threads, 1, 1},
             {launch->blocks, 1, 1},
             launch->chip,
             reinterpret_cast<char*>(shared.data()),
             shared.size()};
  struct sigaction action = {};
  action.sa_sigaction = OnSignal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGSEGV, &action, &usual_action);
  if (sigsetjmp(abandon, true) == 0) {
    for (unsigned i = 0; i < launch->blocks; ++i) {
      current.block.x = InOrder(i, launch->blocks);
      RunBlock(shared);
    }
  }
  sigaction(SIGSEGV, &usual_action, nullptr);
  return fault[0] ? fault : nullptr;
}

void Fault(const char* format, ...) {
  char what[256];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(what, sizeof(what), format, arguments);
  va_end(arguments);
  std::snprintf(fault, sizeof(fault), "%s, in thread %u of block %u of %s<<<%u, %u, %zu>>>", what,
                current.thread.x, current.block.x, launch->kernel->name, launch->blocks,
                launch->threads, launch->shared_bytes);
  siglongjmp(abandon, 1);
}

void Barrier() { Suspend(State::kAtBarrier); }

void Converge(Execute execute, void* operands, int size, uint32_t mask) {
  if (!(mask >> current.thread.x % kWarp & 1)) Fault("a lane is not in its own mask");
  Thread& self = Self();
  self.execute = execute, self.operands = operands, self.size = size, self.mask = mask;
  Suspend(State::kConverging);
}

void Defer(const Deferred& work) { Self().deferred.emplace_back(Self().groups, work); }

void CommitGroup() { ++Self().groups; }

void WaitForGroups(int pending) {
  auto& deferred = Self().deferred;
  auto next = deferred.begin();
  for (; next != deferred.end() && next->first < Self().groups - pending; ++next) {
    next->second.apply(next->second);
  }
  deferred.erase(deferred.begin(), next);
}

float* HoldBack(float* registers, int count) {
  auto& [group, values] = Self().held[registers];
  if (values.empty()) values.assign(registers, registers + count);
  std::memset(registers, kPoison, sizeof(float) * count);
  group = Self().held_groups;
  return values.data();
}

void CommitHeld() { ++Self().held_groups; }

void WaitForHeld(int pending) {
  auto& held = Self().held;
  for (auto each = held.begin(); each != held.end();) {
    const auto& [group, values] = each->second;
    const bool is_done = group < Self().held_groups - pending;
    if (is_done) std::copy(values.begin(), values.end(), each->first);
    each = is_done ? held.erase(each) : std::next(each);
  }
}

}  // namespace simt

// Kernels are compiled with -fsanitize=alignment, which calls this with a source location.
struct SourceLocation {
  const char* file;
  uint32_t line;
};
extern "C" void __ubsan_handle_type_mismatch_v1_abort(void* location, void* address) {
  const auto* at = static_cast<const SourceLocation*>(location);
  simt::Fault("misaligned address %p at %s:%u", address, at->file, at->line);
}
