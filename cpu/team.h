// Runs loops of tasks on the calling thread and the threads of its pool.
#ifndef TFBS_CPU_TEAM_H_
#define TFBS_CPU_TEAM_H_

#include <chrono>
#include <functional>
#include <memory>

#include "cpu/backend.h"

namespace tfbs::cpu {

// The threads of one call: the caller, and helpers from its pool. Helpers wait for the next loop,
// also that of the next call, since waking one takes as long as a small product. They go back to
// the pool when they have been idle for the `patience` of the latest team.
class Team {
 public:
  using Task = std::function<void(int64_t task, int worker)>;

  Team(const Threads& threads, std::chrono::microseconds patience)
      : threads_(threads), patience_(patience) {}
  Team(const Team&) = delete;
  ~Team();

  // Runs tasks 0 to count - 1, started in that order, on workers 0 to workers - 1.
  void For(int64_t count, int workers, const Task& task);
  // The same in any order. Each worker starts on its own share of neighbouring tasks, and so finds
  // in its cache the part of an image that it wrote in the op before.
  void ForInShares(int64_t count, int workers, const Task& task);

 private:
  struct State;

  // Leaves a state, with any helpers that still wait, for the next team. Gives the one left before.
  static std::shared_ptr<State> Exchange(std::shared_ptr<State> state);

  const Threads& threads_;
  const std::chrono::microseconds patience_;
  std::shared_ptr<State> state_;  // a helper may start after the call has returned
};

}  // namespace tfbs::cpu

#endif  // TFBS_CPU_TEAM_H_
