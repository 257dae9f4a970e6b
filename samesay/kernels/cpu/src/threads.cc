#include "threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace samesay {
namespace {

// Long enough to bridge the gaps between the kernels of one step, since a wake-up costs as much
// as a small matmul. An idle engine sleeps.
constexpr auto kSpin = std::chrono::microseconds(200);

// XLA flushes denormals on some of its threads and not on others. Tasks always do, or a result
// would depend on the thread that computed it.
class FlushDenormals {
#if defined(__x86_64__)
  const unsigned saved_ = _mm_getcsr();

 public:
  FlushDenormals() { _mm_setcsr(0x9fc0); }
  ~FlushDenormals() { _mm_setcsr(saved_); }
#elif defined(__aarch64__)
  uint64_t saved_;

 public:
  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(uint64_t{1} << 24) : "memory");
  }
  ~FlushDenormals() { asm volatile("msr fpcr, %0" : : "r"(saved_) : "memory"); }
#endif
};

// Yields now and then, so that waiting never starves the thread it waits for on a shared core.
template <class Ready>
bool spin_briefly(const Ready& ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  do {
    for (int i = 0; i < 256; ++i) {
      if (ready()) return true;
#if defined(__x86_64__)
      _mm_pause();
#endif
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// Each thread, the caller among them, starts on a share of neighbouring tasks, so that it reads
// memory in one long run. It claims them one by one, and then helps with the other shares. So a
// worker that is asleep, or has lost its core, holds up nothing that it has not claimed.
class Pool {
 public:
  void resize(int threads) {
    std::lock_guard<std::mutex> idle(busy_);
    threads_ = std::clamp(threads, 1, kMaxThreads);
  }

  int size() const { return threads_; }

  bool try_run(Index count, void (*task)(const void*, Index), const void* context) {
    std::unique_lock<std::mutex> owner(busy_, std::try_to_lock);
    const int threads = threads_;
    if (!owner || threads == 1) return false;
    for (; started_ < threads; ++started_) std::thread(&Pool::serve, this, started_).detach();
    task_ = task, context_ = context;
    unfinished_ = count;
    for (int t = 0; t < threads; ++t) {
      shares_[t].end = count * (t + 1) / threads;
      shares_[t].unclaimed = shares_[t].end - count * t / threads;
    }
    ++job_;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    drain(0);
    while (!spin_briefly([&] { return unfinished_ == 0; })) continue;
    return true;
  }

 private:
  static constexpr int kMaxThreads = 1024;

  struct alignas(64) Share {
    std::atomic<Index> unclaimed{0};
    Index end = 0;
  };

  void drain(int thread) {
    Index finished = 0;
    for (int threads = threads_, i = 0; i < threads; ++i) {
      Share& share = shares_[(thread + i) % threads];
      for (Index left = share.unclaimed; left > 0;) {
        if (!share.unclaimed.compare_exchange_weak(left, left - 1)) continue;
        task_(context_, share.end - left);  // a claim keeps the job's fields in place
        ++finished;
        left = share.unclaimed;
      }
    }
    if (finished) unfinished_ -= finished;
  }

  void serve(int thread) {
    [[maybe_unused]] FlushDenormals flush;
    uint64_t seen = 0;
    const auto has_work = [&] { return job_ != seen && thread < threads_; };
    for (;;) {
      if (!spin_briefly(has_work)) {
        std::unique_lock<std::mutex> lock(sleep_);
        ++sleepers_;
        wake_.wait(lock, has_work);
        --sleepers_;
      }
      seen = job_;
      drain(thread);
    }
  }

  std::mutex busy_, sleep_;
  std::condition_variable wake_;
  int started_ = 1;
  alignas(64) std::atomic<uint64_t> job_{0};
  std::atomic<int> threads_{1}, sleepers_{0};
  void (*task_)(const void*, Index) = nullptr;
  const void* context_ = nullptr;
  alignas(64) std::atomic<Index> unfinished_{0};
  Share shares_[kMaxThreads];
};

Pool& pool() {
  static Pool* const instance = new Pool;  // never destroyed: its threads outlive main()
  return *instance;
}

}  // namespace

void set_threads(int count) { pool().resize(count); }
int thread_count() { return pool().size(); }

void run_tasks(Index count, void (*task)(const void*, Index), const void* context) {
  [[maybe_unused]] FlushDenormals flush;
  // While another computation holds the pool, or one that this is a task of, this one runs on its own thread.
  thread_local bool holds_pool = false;
  if (count > 1 && !holds_pool) {
    holds_pool = true;
    const bool ran = pool().try_run(count, task, context);
    holds_pool = false;
    if (ran) return;
  }
  for (Index i = 0; i < count; ++i) task(context, i);
}

void* scratch(Use use, size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> buffers[2];
  std::vector<Line>& buffer = buffers[static_cast<int>(use)];
  if (buffer.size() * sizeof(Line) < bytes) buffer.resize(bytes / sizeof(Line) + 1);
  return buffer.data();
}

}  // namespace samesay
