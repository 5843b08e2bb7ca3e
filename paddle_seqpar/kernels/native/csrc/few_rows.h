// Products whose left side has few rows, as for a generated token. The right side is read once, where it lies.
#pragma once

#include "packing.h"

constexpr int kFewRows = 4;  // up to here, reading the right side takes longer than multiplying by it
constexpr Index kFewRowsSpan = 4096;  // of the depth, and of the columns, at a time
constexpr int kStreams = 4;  // rows of the right side that are read side by side

// Where kStreams rows start, from `first` on. Past the end, the last one stands in.
struct Streams {
    Input elements;
    Index starts[kStreams], ahead;

    ALWAYS_INLINE Streams(const Side& side, Index first) : elements(side.rows.elements), ahead(kStreams * side.rows.pitch) {
        UNROLL for (int i = 0; i < kStreams; i++) starts[i] = side.rows.start(std::min(first + i, side.height() - 1));
    }

    // Calls work(column, a vector of each row).
    template <class Work>
    ALWAYS_INLINE void for_each_vector(Index width, Work work) const {
        Vec values[kStreams];
        Index at = 0;
        for (; at + kLanes <= width; at += kLanes) {
            UNROLL for (int i = 0; i < kStreams; i++) {
                __builtin_prefetch(elements.address(starts[i] + at + ahead), 0, kFirstCache);
                values[i] = elements.vector(starts[i] + at);
            }
            work(at, values);
        }
        if (at == width) return;
        UNROLL for (int i = 0; i < kStreams; i++) values[i] = elements.partial(starts[i] + at, width - at);
        work(at, values);
    }
};

// sums[row][n] += the sum over steps of a[row][step] * b[n][step]. Zeros fill up a's rows to whole vectors.
template <int kRows>
__attribute__((noinline)) void add_few_rows(Matrix a, const Side& right, Matrix sums) {
    with_type_known(right, [=](const Side b) __attribute__((always_inline)) {
        for (Index step = 0; b.by_step && step < b.depth; step += kStreams) {
            Vec factors[kRows][kStreams];
            UNROLL for (int row = 0; row < kRows; row++) {
                UNROLL for (int i = 0; i < kStreams; i++) factors[row][i] = splat(a[row][step + i]);
            }
            Streams(b, step).for_each_vector(b.count, [&](Index n, const Vec* values) __attribute__((always_inline)) {
                UNROLL for (int row = 0; row < kRows; row++) {
                    Vec sum = factors[row][0] * values[0];
                    UNROLL for (int i = 1; i < kStreams; i++) sum += step + i < b.depth ? factors[row][i] * values[i] : Vec{};
                    store(sums[row] + n, load(sums[row] + n) + sum);
                }
            });
        }
        for (Index n = 0; !b.by_step && n < b.count; n += kStreams) {
            Vec dots[kRows][kStreams] = {};
            Streams(b, n).for_each_vector(b.depth, [&](Index step, const Vec* values) __attribute__((always_inline)) {
                UNROLL for (int row = 0; row < kRows; row++) {
                    UNROLL for (int i = 0; i < kStreams; i++) dots[row][i] += load(a[row] + step) * values[i];
                }
            });
            UNROLL for (int row = 0; row < kRows; row++) {
                UNROLL for (int i = 0; i < kStreams; i++) sums[row][n + i] += sum_lanes(dots[row][i]);
            }
        }
    });
}

// c[row][n] = or += that sum, for at most kRows rows. `scratch` holds 2 * kFewRows * pitch_for(kFewRowsSpan) floats.
template <int kRows>
void run_few(const Side& a, const Side& b, Rows c, bool adds, float* scratch) {
    if constexpr (kRows > 1) {
        if (a.count < kRows) return run_few<kRows - 1>(a, b, c, adds, scratch);
    }
    const Matrix left{scratch, pitch_for(kFewRowsSpan)}, sums = left.from(kRows);
    for (Index n = 0; n < b.count; n += kFewRowsSpan) {
        const Index count = std::min(kFewRowsSpan, b.count - n);
        for (Index row = 0; row < kRows; row++) std::fill_n(sums[row], round_up(count, kLanes), 0.f);
        for (Index first = 0; first < a.depth; first += kFewRowsSpan) {
            const Side own = a.part(0, kRows, first, kFewRowsSpan);
            for (Index row = 0; row < kRows; row++) {
                for (Index step = 0; step < own.depth; step += own.by_step ? 1 : kLanes) {
                    store(left[row] + step, own.by_step ? own.rows.elements.partial(own.rows.start(step) + row, 1)
                                                        : own.vector<false, false>(row, step));
                }
                store(left[row] + own.depth, Vec{});
            }
            add_few_rows<kRows>(left, b.part(n, kFewRowsSpan, first, kFewRowsSpan), sums);
        }
        for (Index row = 0; row < kRows; row++) {
            float* to = c.floats(row) + n;
            for (Index i = 0; i < count; i++) to[i] = sums[row][i] + (adds ? to[i] : 0);
        }
    }
}
