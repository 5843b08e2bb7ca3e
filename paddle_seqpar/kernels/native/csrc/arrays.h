// The caller's tensors, read as float32, and our own scratch memory.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>

#include "simd.h"

enum class Type : Index { kFloat32, kFloat16, kBfloat16 };

using Halves = std::uint16_t __attribute__((vector_size(2 * LANES)));

ALWAYS_INLINE Bits load_halves(const void* from) {
#if defined(__AVX512F__) && LANES == 16  // GCC would widen each half of the vector on its own
    return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from));
#elif defined(__AVX2__) && LANES == 8
    return (Bits)_mm256_cvtepu16_epi32(load<__m128i>(from));
#else
    return __builtin_convertvector(load<Halves>(from), Bits);
#endif
}

ALWAYS_INLINE Vec from_float16(Bits half) {
    const Ints magnitude = (Ints)half & 0x7fff;
    const Vec subnormal = __builtin_convertvector(magnitude, Vec) * 0x1p-24f;
    const Ints normal = (magnitude << 13) + (112 << 23) + ((magnitude >= 0x7c00) & (112 << 23));
    return (Vec)((half & 0x8000) << 16 | (Bits)(magnitude < 0x400 ? (Ints)subnormal : normal));
}

constexpr int kFirstCache = 3, kSecondCache = 2;  // as __builtin_prefetch names them

struct Input {
    const void* data;
    Type type;

    Index element_size() const { return type == Type::kFloat32 ? 4 : 2; }
    const char* address(Index offset) const { return static_cast<const char*>(data) + offset * element_size(); }

    ALWAYS_INLINE Vec vector(Index offset) const {
        if (type == Type::kFloat32) return load(static_cast<const float*>(data) + offset);
        const Bits halves = load_halves(static_cast<const std::uint16_t*>(data) + offset);
        return type == Type::kBfloat16 ? (Vec)(halves << 16) : from_float16(halves);
    }

    // Lanes from `count` on are zero.
    ALWAYS_INLINE Vec vector(Index offset, Index count) const {
        return count >= kLanes ? vector(offset) : count > 0 ? partial(offset, count) : Vec{};
    }

    __attribute__((noinline)) Vec partial(Index offset, Index count) const {
        float copy[kLanes] = {};
        std::memcpy(copy, address(offset), count * element_size());
        return Input{copy, type}.vector(0);
    }

    ALWAYS_INLINE void read(Index offset, Index count, float* __restrict to) const {
        Index i = 0;
        for (; i + kLanes <= count; i += kLanes) store(to + i, vector(offset + i));
        if (i < count) store_first(to + i, partial(offset + i, count - i), count - i);
    }

    // The processor does not foresee short rows that lie far apart.
    template <int kCache = kFirstCache>
    ALWAYS_INLINE void prefetch(Index offset, Index count) const {
        const char* from = address(offset);
        for (Index byte = 0; byte < count * element_size(); byte += kLineBytes) {
            __builtin_prefetch(from + byte, 0, kCache);
        }
    }
};

ALWAYS_INLINE Input floats(const float* data) { return {data, Type::kFloat32}; }
ALWAYS_INLINE void prefetch(const float* from, Index count) { floats(from).prefetch(0, count); }

// Rows an odd number of cache lines apart spread over all cache sets.
constexpr Index pitch_for(Index width) { return (ceil_div(width, kLineFloats) | 1) * kLineFloats; }

// Uninitialised floats that start on a cache line. They come from posix_memalign, so block_cache.cpp can reuse them.
class Scratch {
  public:
    explicit Scratch(Index count) {
        void* memory = nullptr;
        if (posix_memalign(&memory, kLineFloats * sizeof(float), count * sizeof(float))) throw std::bad_alloc();
        floats_.reset(static_cast<float*>(memory));
    }
    operator float*() const { return floats_.get(); }

  private:
    struct Free {
        void operator()(float* floats) const { std::free(floats); }
    };
    std::unique_ptr<float, Free> floats_;
};
