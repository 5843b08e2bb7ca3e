// From any float type to float32, and from float32 to bfloat16.
#pragma once

#include "arrays.h"
#include "rows.h"

// Mirrored by CastArguments in casts.py.
struct Cast {
    Input from, to;
    Index count;
};

// To the nearest bfloat16, ties to even, in the upper half of each lane. Unlike the instruction, it keeps subnormals.
ALWAYS_INLINE Vec round_to_bfloat16(Vec value) {
    const Bits bits = (Bits)value, nearest = bits + 0x7fff + (bits >> 16 & 1);
    return (Vec)((value == value ? nearest : bits | 0x400000) & 0xffff0000);
}

// The first `count` lanes of a rounded vector.
ALWAYS_INLINE void store_bfloat16(void* to, Vec rounded, Index count) {
    const Halves halves = __builtin_convertvector((Bits)rounded >> 16, Halves);
    count >= kLanes ? std::memcpy(to, &halves, sizeof halves) : std::memcpy(to, &halves, 2 * count);
}

inline void cast(const Cast& c, Index threads) {
    for_each_span(c.count, threads, [c](Index first, Index count) {
        if (c.to.type == Type::kFloat32) return c.from.read(first, count, (float*)c.to.address(first));
        const Input from = floats((const float*)c.from.address(first));
        std::uint16_t* to = (std::uint16_t*)c.to.address(first);
        for (Index i = 0; i < count; i += kLanes) {
            store_bfloat16(to + i, round_to_bfloat16(from.vector(i, count - i)), count - i);
        }
    });
}
