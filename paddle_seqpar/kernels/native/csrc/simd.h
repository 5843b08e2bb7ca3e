// Vectors of the width that this build targets, and the few functions on them that the operators do not give.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#ifndef LANES  // the tests set both, to run the widest blocking on any processor
#if defined(__AVX512F__)
#define LANES 16
#define REGISTERS 32
#elif defined(__AVX2__)
#define LANES 8
#define REGISTERS 16
#elif defined(__aarch64__)
#define LANES 4
#define REGISTERS 32
#else
#define LANES 4
#define REGISTERS 16
#endif
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using Index = std::int64_t;
using Vec = float __attribute__((vector_size(4 * LANES)));
using Quad = float __attribute__((vector_size(16)));
using Ints = std::int32_t __attribute__((vector_size(4 * LANES)));
using Bits = std::uint32_t __attribute__((vector_size(4 * LANES)));

constexpr Index kLanes = LANES;
constexpr Index kLineBytes = 64, kLineFloats = kLineBytes / sizeof(float);  // of the cache
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr float kLog2E = 1.44269504088896341f;
constexpr double kLn2 = 0.693147180559945309;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

template <class V = Vec>
ALWAYS_INLINE V load(const void* from) {
    V value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

ALWAYS_INLINE void store(float* to, Vec value) { std::memcpy(to, &value, sizeof value); }
ALWAYS_INLINE void store_first(float* to, Vec value, Index count) { std::memcpy(to, &value, count * sizeof(float)); }
ALWAYS_INLINE Vec splat(float value) { return value - Vec{}; }
#if defined(__AVX2__) && !defined(__AVX512F__) && LANES == 8  // GCC compares and blends if one is a constant
ALWAYS_INLINE Vec max(Vec a, Vec b) { return __builtin_ia32_maxps256(a, b); }
#else
ALWAYS_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
#endif
ALWAYS_INLINE Vec zero_where(Ints condition, Vec value) { return (Vec)((Ints)value & ~condition); }

ALWAYS_INLINE float sum_lanes(Vec value) {
    Quad quads[kLanes / 4];
    std::memcpy(quads, &value, sizeof value);
    UNROLL for (int half = kLanes / 8; half; half /= 2) {
        UNROLL for (int i = 0; i < half; i++) quads[i] += quads[i + half];
    }
    return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

// 2^x for x < 127, within 2e-7. Exactly 0 below -126.5; NaN stays NaN.
// Each is one long chain of steps, so several are faster side by side than one after another.
template <int kCount>
ALWAYS_INLINE void exp2_each(Vec (&x)[kCount]) {
    constexpr float kRounder = 12582912.f + 127;  // 1.5 * 2^23 pushes the fraction out; 127 is the exponent's bias
    // A minimax polynomial on [-0.5, 0.5].
    constexpr float kTerms[] = {0.00967151753f, 0.0555073377f, 0.24022242f, 0.693146978f, 1.f};
    Vec rounded[kCount], sum[kCount];
    UNROLL for (int i = 0; i < kCount; i++) x[i] = max(splat(-127.f), x[i]);
    UNROLL for (int i = 0; i < kCount; i++) rounded[i] = x[i] + kRounder;
    UNROLL for (int i = 0; i < kCount; i++) x[i] -= rounded[i] - kRounder, sum[i] = splat(0.00132647352f);
    UNROLL for (const float term : kTerms) {
        UNROLL for (int i = 0; i < kCount; i++) sum[i] = sum[i] * x[i] + term;
    }
    UNROLL for (int i = 0; i < kCount; i++) x[i] = sum[i] * (Vec)((Bits)rounded[i] << 23);
}

ALWAYS_INLINE Vec exp2(Vec x) {
    Vec one[] = {x};
    exp2_each(one);
    return one[0];
}

constexpr int kSideBySide = 4;

// For each i below `count`: calls use(i, 2^exponent(i)).
template <class Exponent, class Use>
ALWAYS_INLINE void for_each_power(Index count, Exponent exponent, Use use) {
    Index first = 0;
    for (; first + kSideBySide <= count; first += kSideBySide) {
        Vec powers[kSideBySide];
        UNROLL for (int i = 0; i < kSideBySide; i++) powers[i] = exponent(first + i);
        exp2_each(powers);
        UNROLL for (int i = 0; i < kSideBySide; i++) use(first + i, powers[i]);
    }
    for (; first < count; first++) use(first, exp2(exponent(first)));
}
