// Attention of one new token: an online softmax that reads keys and values once, in the order of memory.
#pragma once

#include <cmath>

#include "buffers.h"
#include "few_rows.h"

// Both are mirrored in one_token.py.
struct CachedKeys {
    Input k, v;
    Index rows, keys;  // one row serves all
};

struct OneToken {
    Input q;
    const CachedKeys* parts;
    float *out, *lse;
    Index part_count, hidden, rows, heads, kv_heads, dim, value_dim;
    double scale;
};

class OneTokenWorker {
  public:
    explicit OneTokenWorker(const OneToken& call) : call_(call), peaks_(call.heads), totals_(call.heads) {}

    void run(Index row, Index first_kv_head, Index stop_kv_head) {
        first_ = first_kv_head, stop_ = stop_kv_head;
        const Index dim = call_.dim, value_dim = call_.value_dim;
        for (Index head = first_ * group_; head < stop_ * group_; head++) {
            std::fill(q_[head], q_[head + 1], 0.f), std::fill(sums_[head], sums_[head + 1], 0.f);
            peaks_[head] = kLowest, totals_[head] = 0;
            call_.q.read((row * call_.heads + head) * dim, dim, q_[head]);
            scale_row(q_[head], q_[head], call_.scale * kLog2E, dim);
        }
        Index hidden = call_.hidden;
        for (const CachedKeys* part = call_.parts; part < call_.parts + call_.part_count; hidden -= part++->keys) {
            for (Index key = std::max<Index>(hidden, 0); key < part->keys; key += kBlockKeys) {
                const Index keys = std::min(kBlockKeys, part->keys - key), at = row % part->rows * part->keys + key;
                score({Rows{part->k, call_.kv_heads * dim}.from(at), false, keys, dim});
                for (Index head = first_ * group_; head < stop_ * group_; head++) soften(head, keys);
                weigh({Rows{part->v, call_.kv_heads * value_dim}.from(at), false, keys, value_dim});
            }
        }
        for (Index head = first_ * group_; head < stop_ * group_; head++) {
            float* out = call_.out + (row * call_.heads + head) * value_dim;
            for (Index d = 0; d < value_dim; d++) out[d] = sums_[head][d] / totals_[head];
            call_.lse[row * call_.heads + head] = peaks_[head] * kLn2 + std::log(totals_[head]);
        }
    }

  private:
    static constexpr Index kBlockKeys = 512;

    // Calls work(the first head, how many, some keys) for a few heads at a time, which share those keys.
    template <int kHeads = kFewRows, class Work>
    ALWAYS_INLINE void for_each_group(const Side& block, Work work) const {
        if constexpr (kHeads > 1) {
            if (group_ % kHeads) return for_each_group<kHeads - 1>(block, work);
        }
        with_type_known(block, [&](const Side side) __attribute__((always_inline)) {
            for (Index key = 0; key < Streams::length(side); key++) {
                Streams streams(side, key);
                for (Index kv_head = first_; kv_head < stop_; kv_head++) {
                    streams.elements.data = side.rows.elements.address(kv_head * side.depth);
                    for (Index head = kv_head * group_; head < (kv_head + 1) * group_; head += kHeads) {
                        work(head, std::integral_constant<int, kHeads>{}, streams);
                    }
                }
            }
        });
    }

    void score(const Side& k) const {
        const Matrix q = q_, scores = weights_;
        for_each_group(k, [=](Index head, auto count, Streams streams) __attribute__((always_inline)) {
            constexpr int kHeads = decltype(count)::value;
            Vec dots[kHeads][kStreams] = {};
            streams.for_each_vector(k.depth, [&](Index at, const Vec* keys) __attribute__((always_inline)) {
                UNROLL for (int h = 0; h < kHeads; h++) {
                    UNROLL for (int i = 0; i < kStreams; i++) dots[h][i] += load(q[head + h] + at) * keys[i];
                }
            });
            UNROLL for (int h = 0; h < kHeads; h++) {
                UNROLL for (int i = 0; i < kStreams; i++) scores[head + h][streams.rows[i]] = sum_lanes(dots[h][i]);
            }
        });
    }

    // Turns scores into weights relative to the new peak, and rescales what was summed under the old one.
    void soften(Index head, Index keys) {
        float* scores = weights_[head];
        std::fill(scores + keys, scores + round_up(keys, kLanes), -kInfinity);
        Vec highest = splat(peaks_[head]), total = {};
        across(keys, [&](Index at) { highest = max(highest, load(scores + at)); });
        float peak = kLowest;
        for (Index lane = 0; lane < kLanes; lane++) peak = std::max(peak, highest[lane]);
        across(keys, [&](Index at) { store(scores + at, exp2(load(scores + at) - peak)), total += load(scores + at); });
        const float shrink = std::exp2(peaks_[head] - peak);
        peaks_[head] = peak, totals_[head] = totals_[head] * shrink + sum_lanes(total);
        scale_row(sums_[head], sums_[head], shrink, call_.value_dim);
    }

    void weigh(const Side& v) const {
        const Matrix weights = weights_, sums = sums_;
        for_each_group(v, [=](Index head, auto count, Streams streams) __attribute__((always_inline)) {
            constexpr int kHeads = decltype(count)::value;
            Vec factors[kHeads][kStreams];
            UNROLL for (int h = 0; h < kHeads; h++) {
                UNROLL for (int i = 0; i < kStreams; i++) factors[h][i] = splat(weights[head + h][streams.rows[i]]);
            }
            streams.for_each_vector(v.depth, [&](Index at, const Vec* values) __attribute__((always_inline)) {
                UNROLL for (int h = 0; h < kHeads; h++) {
                    Vec sum = load(sums[head + h] + at);
                    UNROLL for (int i = 0; i < kStreams; i++) sum += factors[h][i] * values[i];
                    store(sums[head + h] + at, sum);
                }
            });
        });
    }

    const OneToken& call_;
    const Index group_ = call_.heads / call_.kv_heads;
    Index first_ = 0, stop_ = 0;         // of the key/value heads
    std::vector<float> peaks_, totals_;  // in units of log2
    Buffer q_{call_.heads, call_.dim}, sums_{call_.heads, call_.value_dim}, weights_{call_.heads, kBlockKeys};
};

inline void attend_one_token(const OneToken& call, Index allowed_threads) {
    double keys = -call.hidden;
    for (Index part = 0; part < call.part_count; part++) keys += call.parts[part].keys;
    const double elements = keys * call.rows * call.kv_heads * (call.dim + call.value_dim);
    const Index threads = threads_for(kFewRows * elements, allowed_threads);
    const Index share = ceil_div(call.kv_heads, ceil_div(threads, call.rows)), shares = ceil_div(call.kv_heads, share);
    std::vector<OneTokenWorker> workers;
    for (Index thread = 0; thread < threads; thread++) workers.emplace_back(call);
    parallel_for(call.rows * shares, threads, [&](Index task, Index thread) {
        const Index first = task % shares * share;
        workers[thread].run(task / shares, first, std::min(first + share, call.kv_heads));
    });
}
