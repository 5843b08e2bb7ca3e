// Plain threads that live for one call: nothing to clash with Paddle's OpenMP runtime, to spin, or to lose in a fork.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <system_error>
#include <thread>
#include <vector>

#include "simd.h"

#ifdef __SSE__
#include <xmmintrin.h>

// Denormal products of tiny probabilities are a hundred times slower on some x86 processors.
class FlushDenormals {
  public:
    FlushDenormals() { _mm_setcsr(saved_ | kFlushResults | kFlushOperands); }
    ~FlushDenormals() { _mm_setcsr(saved_); }

  private:
    static constexpr unsigned kFlushResults = 0x8000, kFlushOperands = 0x40;
    const unsigned saved_ = _mm_getcsr();
};
#else
struct FlushDenormals {};
#endif

// At most `allowed` threads, each with enough multiply-adds to repay its start.
inline Index threads_for(double multiply_adds, Index allowed) {
    return static_cast<Index>(std::clamp(multiply_adds / 4e6, 1.0, static_cast<double>(allowed)));
}

// Calls work(task, thread) for every task, in no fixed order. `work` must not throw.
inline void parallel_for(Index tasks, Index threads, const std::function<void(Index, Index)>& work) {
    std::atomic<Index> next{0};
    const auto drain = [&](Index thread) {
        [[maybe_unused]] FlushDenormals guard;
        for (Index task = next++; task < tasks; task = next++) work(task, thread);
    };
    std::vector<std::thread> others;
    others.reserve(threads);
    try {
        for (Index thread = 1; thread < std::min(threads, tasks); thread++) others.emplace_back(drain, thread);
    } catch (const std::system_error&) {  // the threads that did start take all the tasks
    }
    drain(0);
    for (std::thread& other : others) other.join();
}
