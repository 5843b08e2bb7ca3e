// The gated delta rule over the tokens of a call, forward and backward.
#pragma once

#include "delta_tile.h"

struct DeltaForward : DeltaTile {
    using DeltaTile::DeltaTile;
    Buffer writes{kDeltaTile, value_dim}, out{kDeltaTile, value_dim};

    void run(bool) {
        read_state(state, rule.state);
        for (Index start = 0; start < rule.tokens; start += kDeltaTile) {
            prepare(start, true);
            find_writes(out, writes);
            for (Index i = 0; i < size; i++) scale_row(q[i], q[i], carried[i], key_dim);
            product(q, state, out, size, value_dim, key_dim, Result::kSet);
            add_triangular_product(scores, writes, out, size, value_dim);
            for (Index i = 0; i < size; i++) std::copy_n(out[i], value_dim, rule.out + of_head(i) * value_dim);
            advance_state(writes);
        }
        write_state(rule.state, state);
    }
};

// A first pass finds the state at each tile's start again. The second runs from the last tile.
struct DeltaBackward : DeltaTile {
    using DeltaTile::DeltaTile;
    const Index tiles = ceil_div(rule.tokens, kDeltaTile), value_rows = round_up(value_dim, kLanes);
    Buffer all_states{tiles * value_rows, key_dim};  // transposed
    Buffer all_errors{tiles * kDeltaTile, value_dim}, all_writes{tiles * kDeltaTile, value_dim};
    Buffer dstate{key_rows, value_dim}, dstate_transposed{value_rows, key_dim};
    Buffer dout{kDeltaTile, value_dim}, dwrites{kDeltaTile, value_dim}, writes_transposed{value_rows, kDeltaTile};
    Buffer dscores{kDeltaTile, kDeltaTile}, derase{kDeltaTile, kDeltaTile};
    Buffer dq{kDeltaTile, key_dim}, dk{kDeltaTile, key_dim};
    float dlog_carried[kDeltaTile], dlog_decay[kDeltaTile];  // the second is summed over the rows of D seen so far

    void run(bool is_first_reader) {
        read_state(state, rule.state);
        for (Index tile = 0; tile < tiles; tile++) {
            const Matrix start = all_states.from(tile * value_rows), writes = all_writes.from(tile * kDeltaTile);
            transpose_into(start, state, key_dim, value_dim);
            prepare(tile * kDeltaTile, false);
            find_writes(all_errors.from(tile * kDeltaTile), writes);
            std::fill(writes[size], writes[round_up(size, kLanes)], 0.f);
            if (tile + 1 < tiles) advance_state(writes);
        }
        read_state(dstate, rule.dstate);
        for (Index tile = tiles - 1; tile >= 0; tile--) {
            prepare(tile * kDeltaTile, true);
            through_writes(all_errors.from(first), all_writes.from(first));
            through_state(all_states.from(tile * value_rows), all_writes.from(first));
            through_decay();
            write_unit_rows(rule.dq, dq, q, q_factor, rule.scale, is_first_reader);
            write_unit_rows(rule.dk, dk, k, k_factor, 1, is_first_reader);
        }
        write_state(rule.dstate, dstate);
    }

    // The gradients of v, beta, P and -A. `dwrites` ends as that of K S.
    void through_writes(Matrix errors, Matrix writes) {
        product(k, dstate, dwrites, size, value_dim, key_dim, Result::kSet);
        std::fill_n(dlog_decay, kDeltaTile, 0.f);
        for (Index i = 0; i < size; i++) {
            read_values(rule.dout, i, dout[i]);
            scale_row(dwrites[i], dwrites[i], lasting()[i], value_dim);
            dlog_decay[i] = dot(dwrites[i], writes[i], value_dim);
        }
        add_triangular_product<Left::kTransposed>(scores, dout, dwrites, size, value_dim);
        substitute<Left::kTransposed>(erase, dwrites, size, value_dim);
        transpose_into(writes_transposed, writes, round_up(size, kLanes), value_dim);
        lower_of_product(dout, writes_transposed, dscores, size, value_dim);
        lower_of_product(dwrites, writes_transposed, derase, size, value_dim);
        for (Index i = 0; i < size; i++) {
            const float dbeta = dot(dwrites[i], errors[i], value_dim) - dot(derase[i], overlap[i], i + 1);
            rule.dbeta[of_head(i)] = dbeta;
            float* dv = rule.dv + of_head(i) * value_dim;
            for_each_vector(value_dim, [&](auto place) { place.write(dv, place.read(dwrites[i]) * beta[i]); });
            scale_row(dwrites[i], dwrites[i], -beta[i] * carried[i], value_dim);
            scale_row(dout[i], dout[i], carried[i], value_dim);
        }
    }

    // What reaches q, k and the earlier state through the two states. `start` is the earlier one, transposed.
    void through_state(Matrix start, Matrix writes) {
        transpose_into(dstate_transposed, dstate, key_dim, value_dim);
        float along = 0;  // first, as reading `start` in order brings it into the cache fastest
        for (Index i = 0; i < value_dim; i++) along += dot(start[i], dstate_transposed[i], key_dim);
        product(dout, start, dq, size, key_dim, value_dim, Result::kSet);
        product(dwrites, start, dk, size, key_dim, value_dim, Result::kSet);
        for (Index i = 0; i < size; i++) {
            dlog_carried[i] = dot(dq[i], q[i], key_dim) + dot(dk[i], k[i], key_dim);
            scale_row(values[i], writes[i], lasting()[i], value_dim);
        }
        product(values, dstate_transposed, dk, size, key_dim, value_dim, Result::kAdd);
        dlog_carried[size - 1] += carried[size - 1] * along;
        for (Index i = 0; i < key_dim; i++) scale_row(dstate[i], dstate[i], carried[size - 1], value_dim);
        product<Left::kTransposed>(q, dout, dstate, key_dim, value_dim, size, Result::kAdd);
        product(k_transposed, dwrites, dstate, key_dim, value_dim, size, Result::kAdd);
    }

    // The gradient of g, and what reaches q and k through P and A. A token's g is in the entries of D that lie across
    // it. Only those are summed, so nothing cancels, and a huge decay gets its tiny gradient.
    void through_decay() {
        float of_carried = 0;
        for (Index i = size - 1; i >= 0; i--) {
            across(i + 1, [&](Index at) {
                const Vec terms =
                    load(dscores[i] + at) * load(scores[i] + at) + load(derase[i] + at) * load(erase[i] + at);
                store(dlog_decay + at, load(dlog_decay + at) + terms);
            });
            of_carried += dlog_carried[i];
            rule.dg[of_head(i)] = of_carried + sum_over(i, [&](auto place) { return place.read(dlog_decay); });
            decay_row(dscores[i], i);
            decay_row(derase[i], i);
            scale_row(derase[i], derase[i], -beta[i], size);
            derase[i][i] = 0;
        }
        add_triangular_product(dscores, k, dq, size, key_dim);
        add_triangular_product<Left::kTransposed>(dscores, q, dk, size, key_dim);
        for (Index i = 0; i < size; i++) {
            for (Index j = 0; j < i; j++) derase[j][i] = derase[i][j];  // K Kᵀ has K on both sides
        }
        product(derase, k, dk, size, key_dim, size, Result::kAdd);
    }

    // The reverse of `read_unit_rows`.
    void write_unit_rows(float* all, Matrix gradient, Matrix rows, const float* factors, float scale, bool sets) const {
        for (Index i = 0; i < size; i++) {
            const float *own = gradient[i], *unit = rows[i], factor = factors[i] * scale;
            const float along = rule.l2_norm && scale ? dot(own, unit, key_dim) / (scale * scale) : 0;
            float* to = all + of_key_head(i);
            for_each_vector(key_dim, [=](auto place) {
                place.write(to,
                            (place.read(own) - along * place.read(unit)) * factor + (sets ? Vec{} : place.read(to)));
            });
        }
    }
};
