#include "cpu/team.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <thread>
#include <vector>

namespace tfbs::cpu {

// Tickets number the tasks of all loops in one rising sequence. `task` and `begin` change only
// while no ticket is out, so whoever holds one may read them.
struct Team::Board {
  explicit Board(int threads) : present(threads) { std::fegetenv(&environment); }

  // False if there was nothing for this worker to do.
  bool Work(int worker) {
    int64_t ticket = next;
    do {
      if (ticket >= end || worker >= workers) return false;
    } while (!next.compare_exchange_weak(ticket, ticket + 1));
    (*task)(ticket - begin, worker);
    ++done;
    return true;
  }

  void Help(int worker) {
    using Clock = std::chrono::steady_clock;
    constexpr auto kPatience = std::chrono::microseconds(200);
    // Threads may differ in whether they flush subnormals, and results must not.
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&environment);
    for (auto busy = Clock::now(); !closed && Clock::now() - busy < kPatience;) {
      if (Work(worker)) {
        while (Work(worker)) continue;
        busy = Clock::now();
      } else {
        std::this_thread::yield();
      }
    }
    std::fesetenv(&own);
    present[worker] = false;
  }

  std::atomic<int64_t> next{0}, end{0}, done{0};
  std::atomic<int> workers{0};
  std::atomic<bool> closed{false};
  const Task* task = nullptr;
  int64_t begin = 0;
  std::vector<std::atomic<bool>> present;
  std::fenv_t environment;
};

Team::~Team() {
  if (board_) board_->closed = true;
}

void Team::For(int64_t count, int workers, const Task& task) {
  workers = std::min<int64_t>(workers, count);
  if (workers <= 1) {
    for (int64_t i = 0; i < count; ++i) task(i, 0);
    return;
  }
  if (!board_) board_ = std::make_shared<Board>(threads_.count);
  Board& board = *board_;
  board.task = &task;
  board.begin = board.end;
  board.workers = workers;
  board.end += count;
  for (int worker = 1; worker < workers; ++worker) {
    if (board.present[worker].exchange(true)) continue;
    threads_.schedule([shared = board_, worker] { shared->Help(worker); });
  }
  while (board.Work(0)) continue;
  while (board.done != board.end) std::this_thread::yield();
}

}  // namespace tfbs::cpu
