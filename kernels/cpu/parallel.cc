#include "parallel.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <system_error>
#include <thread>
#include <vector>

#include "float_mode.h"

namespace fpmix {
namespace {

// An OpenMP runtime's threads do not exist in a forked child, yet it would wait for them.
std::atomic<bool> forked{false};
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

struct Job {
  Job(int64_t tasks, const std::function<void(int64_t, int64_t)>& task) : tasks(tasks), task(task) {}

  void work() {
    const FloatMode mode;
    const int64_t worker = workers++;
    for (int64_t index; (index = next++) < tasks; ++done) task(index, worker);
  }

  const int64_t tasks;
  const std::function<void(int64_t, int64_t)>& task;
  std::atomic<int64_t> next{0}, done{0}, workers{0};
};

// The caller may itself be one of the pool's threads, so it waits for tasks and never for helpers,
// which might be queued behind it. A helper that starts late finds nothing to do; it shares
// ownership of the job to be able to look.
void run_on_pool(const fpmix_context& threads, int64_t helpers, const std::shared_ptr<Job>& job) {
  using Handle = std::shared_ptr<Job>;
  std::vector<std::unique_ptr<Handle>> handles;
  for (int64_t i = 0; i < helpers; ++i) handles.push_back(std::make_unique<Handle>(job));
  const auto help = [](void* handle) { (*std::unique_ptr<Handle>(static_cast<Handle*>(handle)))->work(); };
  for (auto& handle : handles) threads.submit(threads.pool, help, handle.release());
  job->work();
  while (job->done < job->tasks) std::this_thread::yield();
}

void run_on_new_threads(int64_t helpers, Job& job) {
  std::vector<std::thread> started;
  started.reserve(helpers);
  try {
    while (int64_t(started.size()) < helpers) started.emplace_back([&job] { job.work(); });
  } catch (const std::exception&) {
    // The system has no thread to spare. Those that did start do all the tasks.
  }
  job.work();
  for (std::thread& thread : started) thread.join();
}

}  // namespace

void parallel_for(const fpmix_context* threads, int64_t tasks,
                  const std::function<void(int64_t, int64_t)>& task) {
  const FloatMode mode = FloatMode::of_caller();
  const int64_t helpers = std::min(worker_count(threads), tasks) - 1;
  if (helpers > 0 && threads->submit) {
    return run_on_pool(*threads, helpers, std::make_shared<Job>(tasks, task));
  }
  Job job(tasks, task);
  if (helpers <= 0) {
    job.work();
  } else if (threads->openmp && !forked) {
    // Always the full team: OpenMP ends and restarts threads when a team changes size.
    threads->openmp([](void* shared) { static_cast<Job*>(shared)->work(); }, &job, threads->count, 0);
  } else {
    run_on_new_threads(helpers, job);
  }
}

}  // namespace fpmix
