// Vectors of the width that this build targets, and the few functions on them that the operators do not give.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>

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
using Ints = std::int32_t __attribute__((vector_size(4 * LANES)));
using Bits = std::uint32_t __attribute__((vector_size(4 * LANES)));

constexpr Index kLanes = LANES;
constexpr Index kLineFloats = 16;  // in one cache line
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
ALWAYS_INLINE Vec splat(float value) { return value - Vec{}; }
ALWAYS_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
ALWAYS_INLINE Vec zero_where(Ints condition, Vec value) { return (Vec)((Ints)value & ~condition); }

ALWAYS_INLINE float sum_lanes(Vec value) {
    float sum = 0;
    for (Index lane = 0; lane < kLanes; lane++) sum += value[lane];
    return sum;
}

// 2^x for x < 127, within 2e-7. Exactly 0 below -126, so that no denormal appears; NaN stays NaN.
ALWAYS_INLINE Vec exp2(Vec x) {
    constexpr float kRounder = 12582912.f + 127;  // 1.5 * 2^23 pushes the fraction out; 127 is the exponent's bias
    const Vec rounded = x + kRounder;
    const Vec f = x - (rounded - kRounder);
    const Vec high_terms = 0.0555073377f + f * (0.00967151753f + f * 0.00132647352f);  // minimax on [-0.5, 0.5]
    const Vec fraction = 1.f + f * (0.693146978f + f * (0.24022242f + f * high_terms));
    return zero_where(x < -126.f, fraction * (Vec)((Bits)rounded << 23));
}
