// The update of float32 weights, each in one pass.
#pragma once

#include <cmath>

#include "casts.h"

// Mirrored by AdamWArguments in updates.py. The powers are the betas' for this step.
struct AdamW {
    float *weight, *moment1, *moment2;
    const float* gradient;
    Index count;
    double factor, rate, beta1, beta2, power1, power2, epsilon, decay;
};

ALWAYS_INLINE Vec square_root(Vec x) {
    UNROLL for (int lane = 0; lane < kLanes; lane++) x[lane] = std::sqrt(x[lane]);
    return x;
}

inline void adamw(const AdamW& a, Index threads) {
    const double correction = std::sqrt(1 - a.power2);
    const float factor = a.factor, beta1 = a.beta1, beta2 = a.beta2, epsilon = a.epsilon * correction;
    const float rate = a.rate * correction / (1 - a.power1), shrink = a.rate * a.decay;
    for_each_span(a.count, threads, [=](Index first, Index count) {
        float *weights = a.weight + first, *means = a.moment1 + first, *squares = a.moment2 + first;
        for_each_vector(count, [=](auto place) {
            const Vec gradient = place.read(a.gradient + first) * factor, weight = place.read(weights);
            const Vec mean = beta1 * place.read(means) + (1 - beta1) * gradient;
            const Vec square = beta2 * place.read(squares) + (1 - beta2) * gradient * gradient;
            place.write(means, mean);
            place.write(squares, square);
            place.write(weights, weight - shrink * weight - rate * (mean / (square_root(square) + epsilon)));
        });
    });
}

// Mirrored by FollowArguments in updates.py. Where a master does not round to its bfloat16 weight, it becomes that.
struct Follow {
    Input weight;
    float* master;
    Index count;
};

inline void follow(const Follow& f, Index threads) {
    for_each_span(f.count, threads, [f](Index first, Index count) {
        for_each_vector(count, [=](auto place) {
            const Vec weight = f.weight.vector(first + place.at, count - place.at);
            const Vec master = place.read(f.master + first);
            place.write(f.master + first, round_to_bfloat16(master) == weight ? master : weight);
        });
    });
}
