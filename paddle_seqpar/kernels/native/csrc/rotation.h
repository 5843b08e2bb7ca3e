// Rotary embedding.
#pragma once

#include "rows.h"

// Mirrored by RotationArguments in tokenwise.py.
struct Rotation {
    const float *x, *cos, *sin;  // [rows, heads, dim], and [angle_rows, pairs], which repeat along x's rows
    float* out;
    Index rows, heads, dim, angle_rows, pairs, interleaved;
};

// Pair i is elements kStep * i and kStep * i + gap.
template <Index kStep>
ALWAYS_INLINE void rotate_head(const float* x, const float* cos, const float* sin, float* __restrict out, Index pairs) {
    const Index gap = kStep == 2 ? 1 : pairs;
    for (Index i = 0; i < pairs; i++) {
        const float first = x[kStep * i], second = x[kStep * i + gap];
        out[kStep * i] = first * cos[i] - second * sin[i];
        out[kStep * i + gap] = second * cos[i] + first * sin[i];
    }
}

inline void rotate(const Rotation& r, Index threads) {
    for_each_row(r.rows, r.heads * r.dim, threads, [&](Index row) {
        const float *cos = r.cos + row % r.angle_rows * r.pairs, *sin = r.sin + row % r.angle_rows * r.pairs;
        for (Index head = row * r.heads; head < (row + 1) * r.heads; head++) {
            const float* x = r.x + head * r.dim;
            float* out = r.out + head * r.dim;
            r.interleaved ? rotate_head<2>(x, cos, sin, out, r.pairs) : rotate_head<1>(x, cos, sin, out, r.pairs);
            std::copy(x + 2 * r.pairs, x + r.dim, out + 2 * r.pairs);
        }
    });
}
