// Products whose left side has few rows, as for a generated token. The right side is read once, where it lies.
#pragma once

#include "packing.h"

constexpr int kFewRows = 4;  // up to here, reading the right side takes longer than multiplying by it
constexpr Index kFewRowsSpan = 4096;  // of the depth, and of the columns, at a time
constexpr int kStreams = 4;  // rows of the right side that are read side by side; prefetching them is slower

// One row from each of kStreams equal parts of a side. The processor foresees reads only if each part is read in order.
// Past the end, the last row stands in.
struct Streams {
    Input elements;
    Index rows[kStreams], starts[kStreams];

    static Index length(const Side& side) { return ceil_div(side.height(), kStreams); }

    ALWAYS_INLINE Streams(const Side& side, Index first) : elements(side.rows.elements) {
        UNROLL for (int i = 0; i < kStreams; i++) {
            rows[i] = first + i * length(side), starts[i] = side.rows.start(std::min(rows[i], side.height() - 1));
        }
    }

    // Calls work(column, a vector of each row).
    template <class Work>
    ALWAYS_INLINE void for_each_vector(Index width, Work work) const {
        Vec values[kStreams];
        Index at = 0;
        for (; at + kLanes <= width; at += kLanes) {
            UNROLL for (int i = 0; i < kStreams; i++) values[i] = elements.vector(starts[i] + at);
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
        for (Index step = 0; b.by_step && step < Streams::length(b); step++) {
            const Streams streams(b, step);
            Vec factors[kRows][kStreams];
            UNROLL for (int row = 0; row < kRows; row++) {
                UNROLL for (int i = 0; i < kStreams; i++) factors[row][i] = splat(a[row][streams.rows[i]]);
            }
            streams.for_each_vector(b.count, [&](Index n, const Vec* values) __attribute__((always_inline)) {
                UNROLL for (int row = 0; row < kRows; row++) {
                    Vec sum = factors[row][0] * values[0];
                    UNROLL for (int i = 1; i < kStreams; i++) {
                        if (streams.rows[i] < b.depth) sum += factors[row][i] * values[i];
                    }
                    store(sums[row] + n, load(sums[row] + n) + sum);
                }
            });
        }
        for (Index n = 0; !b.by_step && n < Streams::length(b); n++) {
            const Streams streams(b, n);
            Vec dots[kRows][kStreams] = {};
            streams.for_each_vector(b.depth, [&](Index step, const Vec* values) __attribute__((always_inline)) {
                UNROLL for (int row = 0; row < kRows; row++) {
                    UNROLL for (int i = 0; i < kStreams; i++) dots[row][i] += load(a[row] + step) * values[i];
                }
            });
            UNROLL for (int row = 0; row < kRows; row++) {
                UNROLL for (int i = 0; i < kStreams; i++) sums[row][streams.rows[i]] += sum_lanes(dots[row][i]);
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
