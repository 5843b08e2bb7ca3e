// The register-blocked product behind every matrix multiplication here.
#pragma once

#include "pairs.h"

// A tile of sums stays in registers: 6 x 2 of 16, or 6 x 4 of 32. The others hold a row of b and one element of a.
constexpr int kTileRows = 6;
constexpr int kTileVectors = REGISTERS / 8;
constexpr Index kPanel = kTileVectors * kLanes;  // columns of a tile

struct Matrix {
    float* data;
    Index pitch;

    float* operator[](Index row) const { return data + row * pitch; }
    Matrix from(Index row, Index column = 0) const { return {data + row * pitch + column, pitch}; }
};

enum class Left { kPlain, kTransposed };
enum class Result { kSet, kAdd };

template <bool kPairs, Left left, int kRows, int kVectors>
ALWAYS_INLINE void add_step(Vec (&sums)[kRows][kVectors], Matrix a, Matrix b, Index step) {
    Vec row_of_b[kVectors];
    UNROLL for (int v = 0; v < kVectors; v++) row_of_b[v] = load(b[step] + v * kLanes);
    UNROLL for (int row = 0; row < kRows; row++) {
        const float* factor = left == Left::kPlain ? a[row] + step : a[step] + row;
        UNROLL for (int v = 0; v < kVectors; v++) {
            if constexpr (kPairs) {
                sums[row][v] = add_pair_products(sums[row][v], factor, row_of_b[v]);
            } else {
                sums[row][v] += splat(*factor) * row_of_b[v];
            }
        }
    }
}

template <bool kPairs, Left left, int kRows, int kVectors>
ALWAYS_INLINE void multiply_tile(Matrix a, Matrix b, Matrix c, Index depth, Result result) {
    Vec sums[kRows][kVectors] = {};
#ifndef __clang__  // when it unrolls, it reads ahead and spills the sums
#pragma GCC unroll 4
#endif
    for (Index step = 0; step < depth; step++) add_step<kPairs, left>(sums, a, b, step);
    UNROLL for (int row = 0; row < kRows; row++) {
        UNROLL for (int v = 0; v < kVectors; v++) {
            float* to = c[row] + v * kLanes;
            store(to, result == Result::kAdd ? load(to) + sums[row][v] : sums[row][v]);
        }
    }
}

// Tiles of kRows rows while they fit, then lower ones for the rest.
template <bool kPairs, Left left, int kRows, int kVectors>
__attribute__((noinline)) void multiply_panel(Matrix a, Matrix b, Matrix c, Index rows, Index depth, Result result) {
    // Two tiles of 4 rows keep the multipliers busy; one of 2 rows does not.
    for (; rows >= kRows && !(kRows == 6 && rows == 8); rows -= kRows) {
        multiply_tile<kPairs, left, kRows, kVectors>(a, b, c, depth, result);
        a = left == Left::kPlain ? a.from(kRows) : a.from(0, kRows);
        c = c.from(kRows);
    }
    if constexpr (kRows > 1) {
        if (rows) multiply_panel<kPairs, left, (kRows == 6 ? 4 : kRows / 2), kVectors>(a, b, c, rows, depth, result);
    }
}

// c[rows, columns] = or += a[rows, depth] b[depth, columns], where columns is a multiple of kLanes.
// With kPairs, a and b hold pairs, and depth counts those.
template <bool kPairs, Left left, int kVectors = kTileVectors>
ALWAYS_INLINE void multiply(Matrix a, Matrix b, Matrix c, Index rows, Index columns, Index depth, Result result) {
    for (; columns >= kVectors * kLanes; columns -= kVectors * kLanes) {
        multiply_panel<kPairs, left, kTileRows, kVectors>(a, b, c, rows, depth, result);
        b = b.from(0, kVectors * kLanes);
        c = c.from(0, kVectors * kLanes);
    }
    if constexpr (kVectors > 1) {
        if (columns) multiply<kPairs, left, kVectors / 2>(a, b, c, rows, columns, depth, result);
    }
}
