// The caller's tensors, read as float32, and our own scratch memory.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>

#include "simd.h"

enum class Type : Index { kFloat32, kFloat16, kBfloat16 };

ALWAYS_INLINE float from_bits(std::uint32_t bits) { return load<float>(&bits); }

ALWAYS_INLINE float from_float16(std::uint32_t half) {
    const std::uint32_t magnitude = half & 0x7fff, sign = (half & 0x8000) << 16;
    const float subnormal = static_cast<std::int32_t>(magnitude) * 0x1p-24f;
    const std::uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7c00 ? 224u : 112u) << 23);
    const std::uint32_t is_subnormal = -static_cast<std::uint32_t>(magnitude < 0x400);
    return from_bits(sign | (load<std::uint32_t>(&subnormal) & is_subnormal) | (normal & ~is_subnormal));
}

constexpr int kFirstCache = 3, kSecondCache = 2;  // as __builtin_prefetch names them

struct Input {
    const void* data;
    Type type;

    ALWAYS_INLINE void read(Index offset, Index count, float* __restrict to) const {
        if (type == Type::kFloat32) {
            const float* from = static_cast<const float*>(data) + offset;
            Index i = 0;
            for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
            for (; i < count; i++) to[i] = from[i];
            return;
        }
        const std::uint16_t* from = static_cast<const std::uint16_t*>(data) + offset;
        if (type == Type::kFloat16) {
            for (Index i = 0; i < count; i++) to[i] = from_float16(from[i]);
        } else {
            for (Index i = 0; i < count; i++) to[i] = from_bits(static_cast<std::uint32_t>(from[i]) << 16);
        }
    }

    // The processor does not foresee short rows that lie far apart.
    template <int kCache = kFirstCache>
    ALWAYS_INLINE void prefetch(Index offset, Index count) const {
        const Index size = type == Type::kFloat32 ? 4 : 2;
        const char* from = static_cast<const char*>(data) + offset * size;
        for (Index byte = 0; byte < count * size; byte += 4 * kLineFloats) __builtin_prefetch(from + byte, 0, kCache);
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
