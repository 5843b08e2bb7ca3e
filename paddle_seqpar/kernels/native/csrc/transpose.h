// Transposing, in squares of one vector's width.
#pragma once

#include <utility>

#include "multiply.h"

// Swaps blocks of kBlock lanes: gives the even ones of a and b in turn or, with kOdd, the odd ones.
template <int kBlock, int kOdd, int... kLane>
ALWAYS_INLINE Vec alternate(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (kLane & kBlock ? LANES + kLane - kBlock : kLane) + kOdd * kBlock...);
#else
    return __builtin_shuffle(a, b, Ints{(kLane & kBlock ? LANES + kLane - kBlock : kLane) + kOdd * kBlock...});
#endif
}

template <int kBlock = LANES / 2>
ALWAYS_INLINE void transpose(Vec (&square)[kLanes]) {
    constexpr std::make_integer_sequence<int, LANES> kAll;
    UNROLL for (int i = 0; i < kLanes; i++) {
        if (i & kBlock) continue;
        const Vec a = square[i], b = square[i + kBlock];
        square[i] = alternate<kBlock, 0>(a, b, kAll), square[i + kBlock] = alternate<kBlock, 1>(a, b, kAll);
    }
    if constexpr (kBlock > 1) transpose<kBlock / 2>(square);
}

// Both sizes are those of `from`, and are rounded up to whole vectors.
inline void transpose_into(Matrix to, Matrix from, Index rows, Index columns) {
    for (Index column = 0; column < columns; column += kLanes) {  // writing in order, as `to` may not be in the cache
        for (Index row = 0; row < rows; row += kLanes) {
            Vec square[kLanes];
            UNROLL for (int i = 0; i < kLanes; i++) square[i] = load(from[row + i] + column);
            transpose(square);
            UNROLL for (int i = 0; i < kLanes; i++) store(to[column + i] + row, square[i]);
        }
    }
}
