// Runs teams and the plan cache from several threads at once, for ThreadSanitizer to watch.
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <thread>

#include "core/layout_plan.h"
#include "core/plan.h"
#include "cpu/team.h"

namespace tfbs {
namespace {

void Require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::abort();
}

// Each loop reads what the last one wrote, and each worker has sums of its own. Helpers pass from
// one team to the next, also to another thread's.
void RunTeams() {
  for (int call = 0; call < 200; ++call) {
    std::mutex mutex;
    std::vector<std::thread> helpers;
    const cpu::Threads pool{4, [&](std::function<void()> work) {
                              std::lock_guard<std::mutex> lock(mutex);
                              helpers.emplace_back(std::move(work));
                            }};
    {
      cpu::Team team(pool, std::chrono::microseconds(call % 2 ? 10 : 200));
      std::vector<int> values(1 + call % 37);
      for (int loop = 1; loop <= 5; ++loop) {
        std::vector<size_t> sums(1 + (call + loop) % 4);
        const auto run = loop % 2 ? &cpu::Team::For : &cpu::Team::ForInShares;
        (team.*run)(values.size(), sums.size(), [&](int64_t task, int worker) {
          sums.at(worker) += ++values[(task + loop) % values.size()];
          std::this_thread::yield();
        });
        Require(std::accumulate(sums.begin(), sums.end(), size_t{0}) == loop * values.size(),
                "each task runs once");
      }
    }
    for (size_t i = 0;; ++i) {  // a late helper may still summon another
      std::unique_lock<std::mutex> lock(mutex);
      if (i == helpers.size()) break;
      std::thread helper = std::move(helpers[i]);
      lock.unlock();
      helper.join();
    }
  }
}

struct Outputs {
  explicit Outputs(const LayoutPlan& plan) : count(plan.outputs()) {}
  size_t bytes() const { return 1 << 20; }  // so that the cache must evict
  int count;
};

void UsePlans(int seed) {
  for (int i = 0; i < 3000; ++i) {
    const int32_t size = 1 + (i * (1 + seed)) % 700;
    const int32_t words[] = {0x594C5342, 1, 1, size, 1, size, 1, 0, 1, 0};  // one block
    std::shared_ptr<const LayoutPlan> plan;
    Require(GetPlan({{reinterpret_cast<const char*>(words), sizeof(words)}, {}}, plan).ok(),
            "the layout decodes");
    Require(Plan::Extension<Outputs>(*plan).count == size, "a plan is its own");
  }
}

}  // namespace
}  // namespace tfbs

int main() {
  std::vector<std::thread> threads;
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back(tfbs::UsePlans, i / 2);
    if (i < 2) threads.emplace_back(tfbs::RunTeams);
  }
  for (std::thread& thread : threads) thread.join();
}
