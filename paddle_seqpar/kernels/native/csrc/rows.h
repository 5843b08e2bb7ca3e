// Walking over contiguous float32 rows: whole vectors, a ragged end, and blocks of rows on several threads.
#pragma once

#include "threads.h"

// A place in a row where a whole vector fits.
struct Whole {
    Index at;

    Vec read(const float* row, float = 0) const { return load(row + at); }
    void write(float* row, Vec value) const { store(row + at, value); }
    Vec only_inside(Vec value) const { return value; }
};

// The last `count` elements of a row. Lanes past them read as `filler`.
struct Partial {
    Index at, count;

    Vec read(const float* row, float filler = 0) const {
        Vec value = splat(filler);
        std::memcpy(&value, row + at, count * sizeof(float));
        return value;
    }
    void write(float* row, Vec value) const { store_first(row + at, value, count); }
    Vec only_inside(Vec value) const {
        for (Index lane = count; lane < kLanes; lane++) value[lane] = 0;
        return value;
    }
};

template <class Work>
ALWAYS_INLINE void for_each_vector(Index count, Work work) {
    Index at = 0;
    for (; at + kLanes <= count; at += kLanes) work(Whole{at});
    if (at < count) work(Partial{at, count - at});
}

template <class Term>
ALWAYS_INLINE float sum_over(Index count, Term term) {
    Vec sum = {}, other_sum = {};  // two chains hide the latency
    for_each_vector(count, [&](auto place) {
        const Vec next = sum + place.only_inside(term(place));
        sum = other_sum, other_sum = next;
    });
    return sum_lanes(sum + other_sum);
}

constexpr Index kBlockRows = 64;

// Calls work(row) for every row. Each block of kBlockRows rows runs on one thread, in order.
template <class Work>
void for_each_row(Index rows, Index columns, Index allowed_threads, Work work) {
    constexpr double kCostPerElement = 32;  // in multiply-adds
    const Index threads = threads_for(kCostPerElement * rows * columns, allowed_threads);
    parallel_for(ceil_div(rows, kBlockRows), threads, [&](Index block, Index) {
        for (Index row = block * kBlockRows; row < std::min(rows, (block + 1) * kBlockRows); row++) work(row);
    });
}

// Calls work(first, count) for spans that cover `count` elements.
template <class Work>
void for_each_span(Index count, Index allowed_threads, Work work) {
    constexpr Index kSpan = 1024;
    for_each_row(ceil_div(count, kSpan), kSpan, allowed_threads,
                 [&](Index span) { work(span * kSpan, std::min(kSpan, count - span * kSpan)); });
}
