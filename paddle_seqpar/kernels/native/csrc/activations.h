// Activations, plain and gated. Each is x times a weight between 0 and 1.
#pragma once

#include "rows.h"

enum class Curve : Index { kSilu, kGelu, kGeluTanh, kRelu };

// Mirrored by ActivationArguments in tokenwise.py. Without `up` there is no gate.
struct Activation {
    const float *x, *up, *dout;
    float *out, *dx, *dup;
    Index count;
    Curve curve;
};

struct Point {
    Vec value, slope;
};

ALWAYS_INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & 0x7fffffffu); }

ALWAYS_INLINE Point sigmoid(Vec x) {
    const Vec small = exp2(magnitude(x) * -kLog2E), upper = 1.f / (1.f + small), lower = small * upper;
    return {x < 0 ? lower : upper, lower * upper};
}

// The normal distribution function, by formula 26.2.17 of Abramowitz and Stegun: within 8e-8.
ALWAYS_INLINE Point normal_distribution(Vec x) {
    const Vec density = 0.3989422804f * exp2(x * x * (-0.5f * kLog2E));
    const Vec t = 1.f / (1.f + 0.2316419f * magnitude(x));
    const Vec series = 0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
    const Vec tail = density * t * series;
    return {x < 0 ? tail : 1.f - tail, density};
}

template <Curve curve>
ALWAYS_INLINE Point weight_of(Vec x) {
    if constexpr (curve == Curve::kSilu) return sigmoid(x);
    if constexpr (curve == Curve::kGelu) return normal_distribution(x);
    if constexpr (curve == Curve::kGeluTanh) {  // (1 + tanh(u)) / 2 is sigmoid(2u)
        constexpr float kLinear = 1.5957691216f, kCubic = 0.044715f * kLinear;
        const Point inner = sigmoid(x * (kLinear + kCubic * x * x));
        return {inner.value, inner.slope * (kLinear + 3 * kCubic * x * x)};
    }
    return {zero_where(x <= 0, splat(1)), Vec{}};
}

template <Curve curve>
void activate_span(const Activation a, Index first, Index count) {
    const auto up_at = [&](auto place) { return a.up ? place.read(a.up + first) : splat(1); };
    if (!a.dout) {
        for_each_vector(count, [&](auto place) {
            const Vec x = place.read(a.x + first);
            place.write(a.out + first, x * weight_of<curve>(x).value * up_at(place));
        });
        return;
    }
    for_each_vector(count, [&](auto place) {
        const Vec x = place.read(a.x + first), dout = place.read(a.dout + first);
        const Point weight = weight_of<curve>(x);
        place.write(a.dx + first, dout * up_at(place) * (weight.value + x * weight.slope));
        if (a.up) place.write(a.dup + first, dout * x * weight.value);
    });
}

// Backward if `dout` is given, and forward if not.
inline void activate(const Activation& a, Index threads) {
    constexpr decltype(&activate_span<Curve::kSilu>) kByCurve[] = {
        activate_span<Curve::kSilu>,
        activate_span<Curve::kGelu>,
        activate_span<Curve::kGeluTanh>,
        activate_span<Curve::kRelu>,
    };
    const auto run = kByCurve[static_cast<Index>(a.curve)];
    for_each_span(a.count, threads, [&](Index first, Index count) { run(a, first, count); });
}
