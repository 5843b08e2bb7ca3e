// RMSNorm, and LayerNorm if `centred`.
#pragma once

#include <cmath>

#include "rows.h"

// Mirrored by NormArguments in tokenwise.py. `bias` may be null.
struct Norm {
    const float *x, *weight, *bias, *dout;
    float *out, *dx, *dweight, *dbias;
    Index rows, columns, centred;
    double eps;
};

// A row of x, read as its normalised values.
struct UnitRow {
    const float* x;
    float mean = 0, inverse_rms = 1;

    UnitRow(const Norm& norm, Index row) : x(norm.x + row * norm.columns) {
        if (norm.centred) mean = sum_over(norm.columns, [&](auto place) { return place.read(x); }) / norm.columns;
        const float squares = sum_over(norm.columns, [&](auto place) { return at(place) * at(place); });
        inverse_rms = 1 / std::sqrt(squares / norm.columns + norm.eps);
    }

    template <class Place>
    Vec at(Place place) const {
        return (place.read(x) - mean) * inverse_rms;
    }
};

inline void norm_forward(const Norm& norm, Index threads) {
    for_each_row(norm.rows, norm.columns, threads, [&](Index row) {
        const UnitRow unit(norm, row);
        const float *weight = norm.weight, *bias = norm.bias;
        float* out = norm.out + row * norm.columns;
        for_each_vector(norm.columns, [=](auto place) {
            place.write(out, unit.at(place) * place.read(weight) + (bias ? place.read(bias) : Vec{}));
        });
    });
}

inline void norm_backward(const Norm& norm, Index threads) {
    const Index columns = norm.columns, blocks = ceil_div(norm.rows, kBlockRows);
    std::vector<float> block_sums(blocks * 2 * columns);  // kept apart, so that any thread count gives the same sums
    for_each_row(norm.rows, columns, threads, [&](Index row) {
        const UnitRow unit(norm, row);
        const float *weight = norm.weight, *dout = norm.dout + row * columns;
        float *dx = norm.dx + row * columns, *dweight = &block_sums[row / kBlockRows * 2 * columns];
        float* dbias = dweight + columns;
        const auto dunit = [=](auto place) { return place.read(dout) * place.read(weight); };
        const float along = sum_over(columns, [=](auto place) { return dunit(place) * unit.at(place); }) / columns;
        const float mean = norm.centred ? sum_over(columns, dunit) / columns : 0;
        for_each_vector(columns, [=](auto place) {
            const Vec value = unit.at(place), gradient = place.read(dout);
            place.write(dx, (dunit(place) - mean - value * along) * unit.inverse_rms);
            place.write(dweight, place.read(dweight) + gradient * value);
            place.write(dbias, place.read(dbias) + gradient);
        });
    });
    std::fill_n(norm.dweight, columns, 0.f);
    std::fill_n(norm.dbias, columns, 0.f);
    for (Index block = 0; block < blocks; block++) {
        for (Index i = 0; i < columns; i++) norm.dweight[i] += block_sums[2 * block * columns + i];
        for (Index i = 0; i < columns; i++) norm.dbias[i] += block_sums[(2 * block + 1) * columns + i];
    }
}
