// bfloat16 operands. A float's 32 bits hold two of them that are neighbours along a product's depth, and one
// instruction adds both their products into a float32 sum. So a product keeps its form, at half the depth.
#pragma once

#include "simd.h"

#ifdef __AVX512BF16__
constexpr bool kHasPairs = true;

// The 2 * kLanes floats of `first` and then `second`, rounded, in that order.
ALWAYS_INLINE Vec end_to_end(Vec first, Vec second) { return (Vec)_mm512_cvtne2ps_pbh(second, first); }

// Each lane pairs that lane of `low` with that of `high`.
ALWAYS_INLINE Vec lane_by_lane(Vec low, Vec high) {
    const Ints lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Vec)_mm512_permutexvar_epi16((__m512i)(lanes | (lanes + 16) << 16), (__m512i)end_to_end(low, high));
}

ALWAYS_INLINE Vec add_pair_products(Vec sums, const float* pair, Vec pairs) {
    return _mm512_dpbf16_ps(sums, (__m512bh)_mm512_set1_epi32(load<std::int32_t>(pair)), (__m512bh)pairs);
}
#else
constexpr bool kHasPairs = false;
Vec end_to_end(Vec, Vec), lane_by_lane(Vec, Vec), add_pair_products(Vec, const float*, Vec);  // never called
#endif
