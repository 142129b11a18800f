#include "cpu/team.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace tfbs::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// How long a thread with nothing to do keeps looking before it sleeps.
constexpr auto kPatience = std::chrono::microseconds(200);
// A helper that takes longer than this to start is probably queued behind a busy thread.
constexpr auto kLate = std::chrono::microseconds(60);

}  // namespace

// Tickets number the tasks of all loops in one rising sequence. The members that are not atomic
// change only while no ticket is out, so whoever holds one may read them.
struct Team::Board : std::enable_shared_from_this<Board> {
  explicit Board(const Threads& pool) : threads(pool), seats(pool.count) {
    std::fegetenv(&environment);
  }

  void Summon() {
    ++helpers;
    threads.schedule([board = shared_from_this()] { board->Help(); });
  }

  // Takes a free worker's seat, and runs tasks until none is left. False if there is no seat.
  bool Work() {
    const int places = workers;
    int worker = 0;
    while (worker < places && seats[worker].exchange(true)) ++worker;
    if (worker == places) return false;
    ++seated;
    for (int64_t ticket = next; ticket < end && worker < workers;) {
      if (!next.compare_exchange_weak(ticket, ticket + 1)) continue;
      (*task)(ticket - begin, worker);
      // The system often wakes a thread on the waker's own core, and leaves it waiting there for
      // milliseconds beside an idle one. A second wake-up finds the idle core.
      if (spare && seated < workers && next < end && Clock::now() - start > kLate &&
          spare.exchange(false)) {
        Summon();
      }
      if (++done == end) {
        std::lock_guard<std::mutex> lock(mutex);
        finished.notify_one();
      }
      ticket = next;
    }
    --seated;
    seats[worker] = false;
    return true;
  }

  void Help() {
    // Threads may differ in whether they flush subnormals, and results must not.
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&environment);
    for (auto busy = Clock::now(); !closed && Clock::now() - busy < kPatience;) {
      if (next >= end) {
        std::this_thread::yield();
      } else if (Work()) {
        busy = Clock::now();
      } else {
        break;
      }
    }
    std::fesetenv(&own);
    --helpers;
  }

  void Wait() {
    for (const auto idle = Clock::now(); Clock::now() - idle < kPatience;) {
      if (done == end) return;
      std::this_thread::yield();
    }
    std::unique_lock<std::mutex> lock(mutex);
    finished.wait(lock, [this] { return done == end; });
  }

  const Threads& threads;
  std::fenv_t environment;
  const Task* task = nullptr;
  int64_t begin = 0;
  Clock::time_point start;
  std::atomic<int64_t> next{0}, end{0}, done{0};
  std::vector<std::atomic<bool>> seats;
  std::atomic<int> workers{0}, seated{0}, helpers{0};
  std::atomic<bool> spare{false}, closed{false};
  std::mutex mutex;
  std::condition_variable finished;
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
  if (!board_) board_ = std::make_shared<Board>(threads_);
  Board& board = *board_;
  board.task = &task;
  board.begin = board.end;
  board.start = Clock::now();
  board.spare = true;
  board.workers = workers;
  board.end += count;
  for (int missing = workers - 1 - board.helpers; missing > 0; --missing) board.Summon();
  while (board.next < board.end && !board.Work()) std::this_thread::yield();
  board.Wait();
}

}  // namespace tfbs::cpu
