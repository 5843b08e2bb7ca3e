// The gated delta rule on one tile of one head, as matrix products. kernels/delta_rule.py gives the formulas.
#pragma once

#include <cmath>

#include "buffers.h"
#include "transpose.h"

constexpr Index kDeltaTile = 32;  // tokens: longer tiles do more work between them, and shorter ones more on the state

// Mirrored by DeltaRuleArguments in recurrent.py. `state` and `dstate` are read, and then overwritten.
struct DeltaRule {
    Input q, k, v, dout;
    const float *g, *beta;
    const std::int32_t* depth;
    float *state, *out, *dstate, *dq, *dk, *dv, *dg, *dbeta;
    Index batch, tokens, key_heads, heads, key_dim, value_dim, first_head, group_size, l2_norm;
    double scale;
};

template <Left left = Left::kPlain>
ALWAYS_INLINE void product(Matrix a, Matrix b, Matrix c, Index rows, Index columns, Index depth, Result result) {
    multiply<false, left>(a, b, c, rows, round_up(columns, kLanes), depth, result);
}

// c = a b, on and below the diagonal of c `[size, size]`. Some entries above it are written too.
inline void lower_of_product(Matrix a, Matrix b, Matrix c, Index size, Index depth) {
    for (Index first = 0; first < size; first += kPanel) {
        const Index columns = std::min(kPanel, size - first);
        product(a.from(first), b.from(0, first), c.from(first, first), size - first, columns, depth, Result::kSet);
    }
}

// c += a b, or aᵀ b, where a `[size, size]` is zero above its diagonal.
template <Left left = Left::kPlain>
void add_triangular_product(Matrix a, Matrix b, Matrix c, Index size, Index columns) {
    for (Index first = 0; first < size; first += 2 * kTileRows) {
        const Index rows = std::min<Index>(2 * kTileRows, size - first);
        if constexpr (left == Left::kPlain) {
            product(a.from(first), b, c.from(first), rows, columns, first + rows, Result::kAdd);
        } else {
            product<left>(a.from(first, first), b.from(first), c.from(first), rows, columns, size - first,
                          Result::kAdd);
        }
    }
}

// x = (I - a)⁻¹ x, or with aᵀ, where a is strictly lower. Substitution stays accurate when all the keys are alike.
template <Left left = Left::kPlain>
void substitute(Matrix a, Matrix x, Index size, Index columns) {
    constexpr bool kDown = left == Left::kPlain;
    for (Index done = 0; done < size; done += kTileRows) {
        const Index rows = std::min<Index>(kTileRows, size - done), first = kDown ? done : size - done - rows;
        const Index known = kDown ? 0 : first + rows;
        product<left>(kDown ? a.from(first) : a.from(known, first), x.from(known), x.from(first), rows, columns, done,
                      Result::kAdd);
        const auto row_of = [=](int step) { return kDown ? first + step : first + rows - 1 - step; };
        float factors[kTileRows][kTileRows];
        for (int i = 0; i < rows; i++) {
            for (int j = 0; j < i; j++) factors[i][j] = kDown ? a[row_of(i)][row_of(j)] : a[row_of(j)][row_of(i)];
        }
        across(columns, [&](Index at) {
            Vec solved[kTileRows];
            UNROLL for (int i = 0; i < kTileRows; i++) {
                if (i >= rows) break;
                solved[i] = load(x[row_of(i)] + at);
                UNROLL for (int j = 0; j < i; j++) solved[i] += factors[i][j] * solved[j];
                store(x[row_of(i)] + at, solved[i]);
            }
        });
    }
}

// One thread's view of the tile that it works on. Columns past a matrix's width hold zeros.
struct DeltaTile {
    const DeltaRule& rule;
    const Index key_dim = rule.key_dim, value_dim = rule.value_dim, key_rows = round_up(key_dim, kLanes);
    Index row = 0, head = 0, key_head = 0, first = 0, size = 0;
    Buffer q{kDeltaTile, key_dim}, k{kDeltaTile, key_dim}, k_transposed{key_rows, kDeltaTile};
    Buffer decay{kDeltaTile, kDeltaTile}, overlap{kDeltaTile, kDeltaTile};  // D, and K Kᵀ ⊙ D
    Buffer erase{kDeltaTile, kDeltaTile}, scores{kDeltaTile, kDeltaTile};   // -A, and P
    Buffer state{key_rows, value_dim}, values{kDeltaTile, value_dim};
    float beta[kDeltaTile], carried[kDeltaTile], q_factor[kDeltaTile], k_factor[kDeltaTile];

    explicit DeltaTile(const DeltaRule& rule) : rule(rule) {}

    Index token(Index i) const { return row * rule.tokens + first + i; }
    Index of_head(Index i) const { return token(i) * rule.heads + head; }
    Index of_key_head(Index i) const { return (token(i) * rule.key_heads + key_head) * key_dim; }
    bool is_padding(Index i) const { return rule.depth[token(i)] < 0; }
    const float* lasting() const { return decay[size - 1]; }  // how much of each token's write is left at the end

    void read_state(const Buffer& to, const float* all) const {
        to.clear(key_rows);
        const float* from = all + (row * rule.heads + head) * key_dim * value_dim;
        for (Index i = 0; i < key_dim; i++) std::copy_n(from + i * value_dim, value_dim, to[i]);
    }

    void write_state(float* all, Matrix from) const {
        float* to = all + (row * rule.heads + head) * key_dim * value_dim;
        for (Index i = 0; i < key_dim; i++) std::copy_n(from[i], value_dim, to + i * value_dim);
    }

    // Padding reads as zeros, whatever it holds.
    void read_row(const Input& input, Index i, Index offset, Index stride, Index count, float* to) const {
        store(to + (count - 1) / kLanes * kLanes, Vec{});
        if (is_padding(i)) return (void)std::fill_n(to, count, 0.f);
        if (first + i + 4 < rule.tokens) input.prefetch(offset + 4 * stride, count);
        input.read(offset, count, to);
    }

    void read_values(const Input& input, Index i, float* to) const {
        read_row(input, i, of_head(i) * value_dim, rule.heads * value_dim, value_dim, to);
    }

    void read_unit_rows(const Input& input, Matrix to, float* factors, float scale) const {
        for (Index i = 0; i < size; i++) {
            read_row(input, i, of_key_head(i), rule.key_heads * key_dim, key_dim, to[i]);
            factors[i] = rule.l2_norm ? 1 / std::sqrt(dot(to[i], to[i], key_dim) + 1e-6f) : 1;
        }
        for (Index i = 0; i < size; i++) scale_row(to[i], to[i], factors[i] * scale, key_dim);
    }

    // All of the tile from `start` that does not depend on the state.
    void prepare(Index start, bool with_queries) {
        first = start, size = std::min(kDeltaTile, rule.tokens - start);
        read_unit_rows(rule.k, k, k_factor, 1);
        std::fill(k[size], k[round_up(size, kLanes)], 0.f);
        transpose_into(k_transposed, k, round_up(size, kLanes), key_dim);
        // Products of the tokens' decays: the difference of two long sums of their logarithms would lose digits.
        double log_carried = 0;
        for (Index i = 0; i < size; i++) {
            const float g = rule.depth[token(i)] > 0 ? rule.g[of_head(i)] : -kInfinity;
            beta[i] = is_padding(i) ? 0 : rule.beta[of_head(i)];
            carried[i] = std::exp(static_cast<float>(log_carried += g));
            i ? scale_row(decay[i], decay[i - 1], std::exp(g), size) : decay.clear(1);
            decay[i][i] = 1;
        }
        lower_of_product(k, k_transposed, overlap, size, key_dim);
        for (Index i = 0; i < size; i++) {
            decay_row(overlap[i], i);
            overlap[i][i] = 0;
            scale_row(erase[i], overlap[i], -beta[i], size);
        }
        if (!with_queries) return;
        read_unit_rows(rule.q, q, q_factor, rule.scale);
        lower_of_product(q, k_transposed, scores, size, key_dim);
        for (Index i = 0; i < size; i++) decay_row(scores[i], i);
    }

    // Multiplies row i of a `lower_of_product` by that of D, and zeroes the rest.
    void decay_row(float* x, Index i) const {
        const float* factors = decay[i];
        across(size, [=](Index at) { store(x + at, at <= i ? load(x + at) * load(factors + at) : Vec{}); });
    }

    // From the state at the tile's start: E, by which it misses each value, and N, which the tokens write.
    void find_writes(Matrix errors, Matrix writes) {
        product(k, state, errors, size, value_dim, key_dim, Result::kSet);
        for (Index i = 0; i < size; i++) {
            read_values(rule.v, i, values[i]);
            const float *value = values[i], c = carried[i], b = beta[i];
            float *error = errors[i], *write = writes[i];
            across(value_dim, [=](Index at) {
                const Vec missed = load(value + at) - c * load(error + at);
                store(error + at, missed), store(write + at, b * missed);
            });
        }
        substitute(erase, writes, size, value_dim);
    }

    void advance_state(Matrix writes) {
        for (Index i = 0; i < size; i++) scale_row(values[i], writes[i], lasting()[i], value_dim);
        for (Index i = 0; i < key_dim; i++) scale_row(state[i], state[i], carried[size - 1], value_dim);
        product(k_transposed, values, state, key_dim, value_dim, size, Result::kAdd);
    }
};

// Calls `Worker::run` for each value head. Those of one key head add into the same gradients, so one thread takes them.
template <class Worker>
void for_each_head(const DeltaRule& rule, Index allowed_threads) {
    const double work = 3.0 * rule.batch * rule.tokens * rule.heads * rule.key_dim * rule.value_dim;
    const Index tasks = rule.batch * rule.key_heads, threads = std::min(threads_for(work, allowed_threads), tasks);
    std::vector<std::unique_ptr<Worker>> workers;
    for (Index thread = 0; thread < threads; thread++) workers.push_back(std::make_unique<Worker>(rule));
    parallel_for(tasks, threads, [&](Index task, Index thread) {
        Worker& worker = *workers[thread];
        worker.row = task / rule.key_heads, worker.key_head = task % rule.key_heads;
        const Index first = worker.key_head * rule.group_size - rule.first_head % rule.group_size;
        const Index start = std::max<Index>(first, 0), stop = std::min(first + rule.group_size, rule.heads);
        for (worker.head = start; worker.head < stop; worker.head++) worker.run(worker.head == start);
    });
}
