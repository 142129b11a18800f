// How a Team shares out tasks. Workers claim them from one atomic counter, so the caller does them
// all itself if no helper ever gets a thread.
#include "cpu/team.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace tfbs::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// How long the caller keeps looking for the last tasks to end, before it sleeps.
constexpr auto kCallerPatience = std::chrono::microseconds(200);
// A helper that takes longer than this to start is probably queued behind a busy thread.
constexpr auto kLate = std::chrono::microseconds(60);

// The tasks that are left of one worker's share. It has a cache line to itself.
struct alignas(64) Share {
  std::atomic<int64_t> begin, end, left;
};

}  // namespace

// The tasks of all loops are numbered in one rising sequence. The members that are not atomic
// change only between loops, so whoever has claimed a task may read them.
struct Team::State : std::enable_shared_from_this<State> {
  explicit State(int count) : slots(count) {}

  void Summon() {
    ++helpers;
    threads->schedule([state = shared_from_this()] { state->Help(); });
  }

  // The system often wakes a thread on the waker's own core, and leaves it waiting there for
  // milliseconds beside an idle one. A second wake-up finds the idle core.
  void SummonAgainIfLate() {
    if (spare && working < workers && next < end && Clock::now() - start > kLate &&
        spare.exchange(false)) {
      Summon();
    }
  }

  // Takes a free worker's slot, preferably number `worker`, and runs tasks until none is left.
  // False if no slot is free.
  bool Work(bool is_helper, int& worker) {
    const int places = workers;
    int tries = 0;
    while (tries < places && slots[(worker + tries) % places].exchange(true)) ++tries;
    if (tries == places) return false;
    worker = (worker + tries) % places;
    ++working;
    for (int64_t number = next, joined = -1; number < end && worker < workers;) {
      if (!next.compare_exchange_weak(number, number + 1)) continue;
      // Threads may differ in whether they flush subnormals, and results must not. So a helper
      // takes on the caller's floating-point environment when it joins a loop.
      if (is_helper && joined != begin) {
        joined = begin;
        std::fesetenv(&environment);
      }
      (*task)(number - begin, worker);
      SummonAgainIfLate();
      if (++done == end) {
        std::lock_guard<std::mutex> lock(mutex);
        finished.notify_one();
      }
      number = next;
    }
    --working;
    slots[worker] = false;
    return true;
  }

  // What a thread of the pool runs: it joins each loop that starts, until it has been idle too
  // long.
  void Help() {
    std::fenv_t own;
    std::fegetenv(&own);
    int worker = 1;
    bool has_left = false;
    int64_t joined = -1;  // the end of the last loop that it worked on
    for (auto busy = Clock::now(); !has_left && Clock::now() - busy < helper_patience.load();) {
      if (const int64_t latest = end; next >= latest) {
        has_left = joined != latest && LeaveIfSpare();
        std::this_thread::yield();
      } else if (Work(true, worker)) {
        busy = Clock::now(), joined = latest;
      } else {
        break;
      }
    }
    std::fesetenv(&own);
    if (!has_left) --helpers;
  }

  // After a second wake-up there is a helper too many. It would take turns with another thread on
  // one core, and delay each loop.
  bool LeaveIfSpare() {
    int count = helpers;
    return count >= static_cast<int>(slots.size()) &&
           helpers.compare_exchange_strong(count, count - 1);
  }

  void Wait() {
    for (const auto idle = Clock::now(); Clock::now() - idle < kCallerPatience;) {
      if (done == end) return;
      std::this_thread::yield();
    }
    std::unique_lock<std::mutex> lock(mutex);
    finished.wait(lock, [this] { return done == end; });
  }

  const Threads* threads = nullptr;
  std::fenv_t environment;
  const Task* task = nullptr;
  int64_t begin = 0;
  Clock::time_point start;
  // The next task to claim, the end of the current loop, and how many tasks have finished.
  std::atomic<int64_t> next{0}, end{0}, done{0};
  std::vector<std::atomic<bool>> slots;
  std::atomic<int> workers{0}, working{0}, helpers{0};
  std::atomic<std::chrono::microseconds> helper_patience{};
  std::atomic<bool> spare{false};  // whether this loop may still summon one extra helper
  std::mutex mutex;
  std::condition_variable finished;
};

std::shared_ptr<Team::State> Team::Exchange(std::shared_ptr<State> state) {
  static auto* const left = new std::shared_ptr<State>;
  return std::atomic_exchange(left, std::move(state));
}

Team::~Team() {
  if (state_) Exchange(std::move(state_));
}

void Team::For(int64_t count, int workers, const Task& task) {
  workers = std::min<int64_t>(workers, count);
  if (workers <= 1) {
    for (int64_t i = 0; i < count; ++i) task(i, 0);
    return;
  }
  if (!state_) {
    state_ = Exchange(nullptr);
    if (!state_ || state_->slots.size() != static_cast<size_t>(threads_.count)) {
      state_ = std::make_shared<State>(threads_.count);
    }
    state_->threads = &threads_;
    state_->helper_patience = patience_;
    std::fegetenv(&state_->environment);
  }
  State& state = *state_;
  state.task = &task;
  state.begin = state.end;
  state.start = Clock::now();
  state.spare = true;
  state.workers = workers;
  state.end += count;
  for (int missing = workers - 1 - state.helpers; missing > 0; --missing) state.Summon();
  for (int worker = 0; state.next < state.end && !state.Work(false, worker);) {
    std::this_thread::yield();
  }
  state.Wait();
}

void Team::ForInShares(int64_t count, int workers, const Task& task) {
  workers = std::min<int64_t>(workers, count);
  if (workers <= 1) return For(count, workers, task);
  std::vector<Share> shares(workers);
  for (int i = 0; i < workers; ++i) {
    shares[i].begin = count * i / workers;
    shares[i].end = count * (i + 1) / workers;
    shares[i].left = shares[i].end - shares[i].begin;
  }
  // A worker takes its own share from the front, and then the others' from the back. It does all
  // that in one turn, so until the end it writes no cache line that another worker reads. Such a
  // write can take half a microsecond.
  For(workers, workers, [&](int64_t, int worker) {
    for (int i = 0; i < workers; ++i) {
      Share& share = shares[(worker + i) % workers];
      while (share.left > 0 && share.left-- > 0) {
        task(i == 0 ? share.begin++ : --share.end, worker);
        state_->SummonAgainIfLate();
      }
    }
  });
}

}  // namespace tfbs::cpu
