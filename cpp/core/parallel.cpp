#include "core/parallel.hpp"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif
#if defined(_OPENMP) && !defined(_WIN32)
#include <pthread.h>
#endif

namespace steelyard {

#ifdef _OPENMP
namespace {

// Longer than the usual gap between two loops of a training pass, and much shorter than a scheduler time slice.
constexpr std::chrono::microseconds spin_timeout{200};

// Set in a forked child that inherited a thread pool whose threads no longer exist.
std::atomic<bool> must_run_serially{false};

// Lets one thread wait for a condition on atomics: it polls until `spin_timeout`, and then sleeps.
class Waiter {
 public:
  template <class Condition>
  void wait_until(Condition condition, bool should_yield) {
    while (true) {  // polling resumes after a wake-up that came too late, since the next loop is then likely near
      const auto deadline = std::chrono::steady_clock::now() + spin_timeout;
      do {
        if (should_yield) std::this_thread::yield();
        if (condition()) return;
      } while (std::chrono::steady_clock::now() < deadline);
      std::unique_lock lock(mutex_);
      is_sleeping_ = true;
      if (!condition()) wakeup_.wait(lock);
      is_sleeping_ = false;
    }
  }

  // Must be called after the condition has become true.
  void notify() {
    if (!is_sleeping_) return;
    const std::lock_guard lock(mutex_);
    wakeup_.notify_one();
  }

 private:
  std::atomic<bool> is_sleeping_{false};
  std::mutex mutex_;
  std::condition_variable wakeup_;
};

// One call of `parallel_for`. No exception may leave an OpenMP region, so that of the lowest task is stored.
class Loop {
 public:
  Loop(Index n_tasks, const LoopBody& body) : body_(body), first_failed_task_(n_tasks) {}

  void run_task(Index task, int thread) {
    try {
      if (task < first_failed_task_) body_(task, thread);
    } catch (...) {
      const std::lock_guard lock(mutex_);
      if (task < first_failed_task_) {
        first_failed_task_ = task;
        error_ = std::current_exception();
      }
    }
  }

  void rethrow_error() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const LoopBody& body_;
  std::atomic<Index> first_failed_task_;
  std::exception_ptr error_;
  std::mutex mutex_;
};

// The task queue of an OpenMP team. Thread 0 posts one loop at a time, and the other threads are its workers.
//
// A loop has no barrier: thread 0 waits only for tasks that a worker has claimed. A worker yields between loops, so on
// a shared core it is descheduled there rather than inside a task, and thread 0 runs the following loops alone.
class Team {
 public:
  explicit Team(int n_threads) : waiters_(n_threads) {}

  void run_loop(Loop& loop, Index n_tasks, int n_threads) {
    const Index n_workers = std::min<Index>(n_threads, std::ssize(waiters_)) - 1;
    loop_ = &loop;
    last_claimed_task_ = n_tasks;
    n_unfinished_ = n_tasks;
    queue_ = n_tasks * queue_unit + n_workers;
    for (Index thread = 1; thread <= n_workers; ++thread) waiters_[thread].notify();
    // Thread 0 ascends and the workers descend, so in repeated loops a task's data tends to stay in one core's cache.
    for (Index task = 0; claim_task(0); ++task, --n_unfinished_) loop.run_task(task, 0);
    waiters_[0].wait_until([&] { return n_unfinished_ == 0; }, false);
  }

  void run_worker(int thread) {
    while (!is_stopped_) {
      while (claim_task(thread)) {
        loop_->run_task(--last_claimed_task_, thread);
        if (--n_unfinished_ == 0) waiters_[0].notify();
      }
      waiters_[thread].wait_until([&] { return is_stopped_ || has_task(queue_, thread); }, true);
    }
  }

  void stop_workers() {
    is_stopped_ = true;
    for (Waiter& waiter : waiters_) waiter.notify();
  }

 private:
  static bool has_task(std::int64_t queue, int thread) { return queue >= queue_unit && thread <= queue % queue_unit; }

  // After a successful claim the loop cannot end, and so `loop_` stays valid, until the task is counted as finished.
  bool claim_task(int thread) {
    for (std::int64_t queue = queue_; has_task(queue, thread);) {
      if (queue_.compare_exchange_weak(queue, queue - queue_unit)) return true;
    }
    return false;
  }

  // `queue_` is (unclaimed tasks) * queue_unit + (workers of this loop). One word holds both, so that a worker that
  // was descheduled cannot join a later loop that has fewer threads.
  static constexpr std::int64_t queue_unit = 1 << 16;
  std::atomic<std::int64_t> queue_{0};
  std::atomic<Index> last_claimed_task_{0}, n_unfinished_{0};
  std::atomic<bool> is_stopped_{false};
  Loop* loop_ = nullptr;
  std::vector<Waiter> waiters_;
};

// The team whose thread 0 is this thread, while it has no loop in progress.
thread_local Team* idle_team = nullptr;

bool can_open_region(Index n_threads) { return n_threads > 1 && !must_run_serially && !omp_in_parallel(); }

}  // namespace
#endif

int get_max_threads() {
#ifdef _OPENMP
  return omp_get_max_threads();
#else
  return 1;
#endif
}

void register_fork_handlers() {
#if defined(_OPENMP) && !defined(_WIN32)
  static std::atomic<bool> released{false};
  pthread_atfork(
      [] {
#if _OPENMP >= 201811 || (defined(__GNUC__) && __GNUC__ >= 9)
        released = omp_pause_resource_all(omp_pause_soft) == 0;
#endif
      },
      nullptr, [] { must_run_serially = must_run_serially || !released; });
#endif
}

void run_with_team([[maybe_unused]] int n_threads, const std::function<void()>& body) {
#ifdef _OPENMP
  if (can_open_region(n_threads)) {
    Team team(n_threads);
    std::exception_ptr error;
#pragma omp parallel num_threads(n_threads)
    if (const int thread = omp_get_thread_num(); thread > 0) {
      team.run_worker(thread);
    } else {
      idle_team = &team;
      try {
        body();
      } catch (...) {
        error = std::current_exception();
      }
      idle_team = nullptr;
      team.stop_workers();
    }
    if (error) std::rethrow_exception(error);
    return;
  }
#endif
  body();
}

void parallel_for(Index n_tasks, [[maybe_unused]] int n_threads, const LoopBody& body) {
#ifdef _OPENMP
  const int team_size = static_cast<int>(std::min<Index>(n_threads, n_tasks));
  if (team_size > 1 && idle_team) {
    Loop loop(n_tasks, body);
    Team* const team = std::exchange(idle_team, nullptr);
    team->run_loop(loop, n_tasks, team_size);
    idle_team = team;
    return loop.rethrow_error();
  }
  if (can_open_region(team_size)) {
    Loop loop(n_tasks, body);
#pragma omp parallel for num_threads(team_size) schedule(dynamic)
    for (Index task = 0; task < n_tasks; ++task) loop.run_task(task, omp_get_thread_num());
    return loop.rethrow_error();
  }
#endif
  for (Index task = 0; task < n_tasks; ++task) body(task, 0);
}

}  // namespace steelyard
