// Matrices of our own, whose rows are whole vectors, so that no loop over them has a ragged end.
#pragma once

#include "arrays.h"
#include "multiply.h"
#include "rows.h"

struct Buffer : Matrix {
    Scratch memory;

    Buffer(Index rows, Index columns) : memory(rows * pitch_for(columns)) { data = memory, pitch = pitch_for(columns); }
    void clear(Index rows) const { std::fill_n(data, rows * pitch, 0.f); }
};

template <class Work>
ALWAYS_INLINE void across(Index columns, Work work) {
    for (Index at = 0; at < columns; at += kLanes) work(at);
}

ALWAYS_INLINE float dot(const float* a, const float* b, Index columns) {
    return sum_over(round_up(columns, kLanes), [=](auto place) { return place.read(a) * place.read(b); });
}

ALWAYS_INLINE void scale_row(float* to, const float* from, float factor, Index columns) {
    across(columns, [=](Index at) { store(to + at, load(from + at) * factor); });
}
