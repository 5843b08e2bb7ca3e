// Transposing, in squares of 4 by 4. Wider ones are no faster, as memory sets the pace.
#pragma once

#include "multiply.h"

using Quad = float __attribute__((vector_size(16)));

#ifdef __clang__
#define PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
using Picks = int __attribute__((vector_size(16)));
#define PICK(a, b, ...) __builtin_shuffle(a, b, Picks{__VA_ARGS__})
#endif

ALWAYS_INLINE void transpose(Quad (&x)[4]) {
    const Quad a = PICK(x[0], x[1], 0, 4, 1, 5), b = PICK(x[2], x[3], 0, 4, 1, 5);
    const Quad c = PICK(x[0], x[1], 2, 6, 3, 7), d = PICK(x[2], x[3], 2, 6, 3, 7);
    x[0] = PICK(a, b, 0, 1, 4, 5), x[1] = PICK(a, b, 2, 3, 6, 7);
    x[2] = PICK(c, d, 0, 1, 4, 5), x[3] = PICK(c, d, 2, 3, 6, 7);
}
#undef PICK

// Both sizes are those of `from`, and are rounded up to multiples of 4.
inline void transpose_into(Matrix to, Matrix from, Index rows, Index columns) {
    for (Index column = 0; column < columns; column += 4) {  // writing in order, as `to` may not be in the cache
        for (Index row = 0; row < rows; row += 4) {
            Quad square[4];
            UNROLL for (int i = 0; i < 4; i++) square[i] = load<Quad>(from[row + i] + column);
            transpose(square);
            UNROLL for (int i = 0; i < 4; i++) std::memcpy(to[column + i] + row, &square[i], sizeof(Quad));
        }
    }
}
