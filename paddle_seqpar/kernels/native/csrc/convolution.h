// A short causal convolution of each channel, followed by SiLU.
#pragma once

#include "activations.h"

// Mirrored by ConvolutionArguments in recurrent.py. x and dx have `taps - 1` more tokens at their start than `out`.
struct Convolution {
    const float *x, *weight, *dout;
    const std::int32_t* depth;
    float *out, *dx, *dweight;
    Index batch, tokens, channels, taps;
};

// Backward if `dout` is given, and forward if not. A thread takes a strip of channels, so no two add into one place.
inline void convolve(const Convolution& c, Index allowed_threads) {
    const Index channels = c.channels, taps = c.taps, length = c.tokens + taps - 1;
    const Index threads = threads_for(32.0 * c.batch * c.tokens * channels, allowed_threads);
    const Index width = round_up(ceil_div(channels, threads), kLineFloats);  // wide, so that memory is read in order
    parallel_for(ceil_div(channels, width), threads, [&](Index strip, Index) {
        const Index first = strip * width, count = std::min(width, channels - first);
        const float* weight = c.weight + first;
        for (Index tap = 0; c.dout && tap < taps; tap++) std::fill_n(c.dweight + tap * channels + first, count, 0.f);
        for (Index token = 0; token < c.batch * c.tokens; token++) {
            const Index window = (token / c.tokens * length + token % c.tokens) * channels + first;
            const Index own = token * channels + first, hidden = std::max<Index>(taps - 1 - c.depth[token], 0);
            const float* x = c.x + window;
            const auto sum_at = [=](auto place) {
                Vec sum = {};
                for (Index tap = hidden; tap < taps; tap++) {
                    sum += place.read(x + tap * channels) * place.read(weight + tap * channels);
                }
                return sum;
            };
            if (!c.dout) {
                for_each_vector(count, [=, out = c.out + own](auto place) {
                    const Vec sum = sum_at(place);
                    place.write(out, sum * sigmoid(sum).value);
                });
                continue;
            }
            float *dx = c.dx + window, *dweight = c.dweight + first;
            for (Index tap = token % c.tokens ? taps - 1 : 0; tap < taps; tap++) {
                std::fill_n(dx + tap * channels, count, 0.f);
            }
            for_each_vector(count, [=, dout = c.dout + own](auto place) {
                const Vec sum = sum_at(place);
                const Point gate = sigmoid(sum);
                const Vec dsum = place.read(dout) * (gate.value + sum * gate.slope);
                for (Index at = hidden * channels; at < taps * channels; at += channels) {
                    place.write(dx + at, place.read(dx + at) + dsum * place.read(weight + at));
                    place.write(dweight + at, place.read(dweight + at) + dsum * place.read(x + at));
                }
            });
        }
    });
}
