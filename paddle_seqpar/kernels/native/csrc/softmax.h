// The two passes of cross entropy over a chunk of logits.
#pragma once

#include <cmath>

#include "rows.h"

// Mirrored by SoftmaxArguments in tokenwise.py.
struct Softmax {
    float *logits, *lse;  // [rows, columns] and [rows]
    const std::int64_t* labels;
    const float* weights;
    Index rows, columns, valid_columns;
};

inline void row_logsumexp(const Softmax& s, Index threads) {
    constexpr Index kRun = 1024;  // terms summed in float32; a whole vocabulary would lose the small ones
    for_each_row(s.rows, s.columns, threads, [&](Index row) {
        const float* logits = s.logits + row * s.columns;
        Vec peaks = splat(kLowest);
        for_each_vector(s.valid_columns, [&](auto place) { peaks = max(peaks, place.read(logits, kLowest)); });
        float peak = kLowest;
        for (Index lane = 0; lane < kLanes; lane++) peak = std::max(peak, peaks[lane]);
        double total = 0;
        for (Index first = 0; first < s.valid_columns; first += kRun) {
            total += sum_over(std::min(kRun, s.valid_columns - first),
                              [=](auto place) { return exp2((place.read(logits + first) - peak) * kLog2E); });
        }
        s.lse[row] = peak + std::log(total);
    });
}

// Overwrites the logits.
inline void softmax_grad(const Softmax& s, Index threads) {
    for_each_row(s.rows, s.columns, threads, [&](Index row) {
        float* logits = s.logits + row * s.columns;
        const float lse = s.lse[row], weight = s.weights[row];
        for_each_vector(s.valid_columns,
                        [=](auto place) { place.write(logits, exp2((place.read(logits) - lse) * kLog2E) * weight); });
        std::fill(logits + s.valid_columns, logits + s.columns, 0.f);
        if (0 <= s.labels[row] && s.labels[row] < s.columns) logits[s.labels[row]] -= weight;
    });
}
