#ifndef TFBS_PYTHON_BINDING_THREAD_POOL_H_
#define TFBS_PYTHON_BINDING_THREAD_POOL_H_

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace tfbs {

// Stands in for TensorFlow's pool. Its threads never end, so it must never be destroyed.
class ThreadPool {
 public:
  void Reserve(int threads) {
    std::lock_guard<std::mutex> lock(mutex_);
    for (; threads_ < threads; ++threads_) std::thread([this] { Work(); }).detach();
  }

  void Schedule(std::function<void()> work) {
    std::lock_guard<std::mutex> lock(mutex_);
    queue_.push_back(std::move(work));
    ready_.notify_one();
  }

 private:
  void Work() {
    for (;;) {
      std::unique_lock<std::mutex> lock(mutex_);
      ready_.wait(lock, [this] { return !queue_.empty(); });
      const std::function<void()> work = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      work();
    }
  }

  std::mutex mutex_;
  std::condition_variable ready_;
  std::deque<std::function<void()>> queue_;
  int threads_ = 0;
};

}  // namespace tfbs

#endif  // TFBS_PYTHON_BINDING_THREAD_POOL_H_
