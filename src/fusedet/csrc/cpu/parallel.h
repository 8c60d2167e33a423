#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

namespace fusedet {

// Elements below which a range is not worth another thread.
constexpr int64_t kGrainElements = 1 << 14;

// Runs body(begin, end) over [0, count) on torch's threads, in ranges of at least `grain`.
// It is defined in bindings/, so that kernels need no torch header.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

int64_t thread_count();

// Runs every task once. Each thread makes a worker(), and calls it with its tasks. A thread
// that ends its own range takes from the ends of the others, since cores
// that share their matrix unit with a neighbour can differ twofold.
template <typename MakeWorker>
void share_tasks(int64_t count, const MakeWorker& make_worker) {
  std::vector<std::atomic_flag> taken(count);
  parallel_for(count, 1, [&](int64_t begin, int64_t end) {
    auto worker = make_worker();
    for (int64_t task = begin; task < end; ++task) {
      if (!taken[task].test_and_set()) worker(task);
    }
    for (int64_t back = 1; back <= count - (end - begin); ++back) {
      const int64_t task = (begin - back + count) % count;
      if (!taken[task].test_and_set()) worker(task);
    }
  });
}

}  // namespace fusedet
