// Adds a block's share into the gradients, recomputing its probabilities from the final log-sum-exp.
#pragma once

#include "attention_scores.h"

template <bool kPairs>
class BackwardWorker {
  public:
    explicit BackwardWorker(const Attention& block)
        : block_(block),
          slab_(block),
          dk_(block, block.dim),
          dv_(block, block.value_dim),
          scores_(block),
          dropout_(block),
          dout_(block.value_dim),
          dq_(block.dim),
          q_rows_(block.dim),
          dout_rows_(block.value_dim),
          weights_(kKeyTile * kTilePitch),
          dscores_(kKeyTile * kTilePitch) {}

    // `dbias` is [heads, distances] or null; no other thread writes to this share's heads of it.
    void run(const Share& share, float* dbias) {
        slab_.for_each(block_, share, [&] {
            for (Index slot = 0; slot < slab_.count; slot++) {
                dk_.clear(slot, slab_.tiles[slot]);
                dv_.clear(slot, slab_.tiles[slot]);
            }
            slab_.for_each_reader(block_, share, [&](const QueryTile& tile, Index head) {
                read_queries(share.row, tile, head);
                Lookahead soon[] = {{block_, floats(block_.dq), block_.dim, share.row, head, tile.queries},
                                    {block_, block_.q, block_.dim, share.row, head, tile.following},
                                    {block_, block_.dout, block_.value_dim, share.row, head, tile.following},
                                    {block_, block_.final_out, block_.value_dim, share.row, head, tile.following}};
                for (Index slot = 0; slot < slab_.count; slot++) {
                    const Range keys = tile.seen_by_any(slot);
                    if (keys.empty()) continue;
                    for (Index panel = 0; panel < tile.panels(); panel++) {
                        for (Lookahead& rows : soon) rows.step();
                        differentiate(tile, panel, slot, keys);
                    }
                    sum_over_queries(tile, slot, keys);
                    if (dbias) sum_diagonals(tile, keys, dbias + head * block_.distances());
                }
                write_query_gradients(share.row, tile, head);
            });
            write_key_gradients(share);
        });
    }

  private:
    static constexpr Index kTilePitch = pitch_for(kQueryTile);
    static constexpr Index kStrip = 4 * kTileRows;  // keys whose gradients are summed over the same queries

    void read_queries(Index row, const QueryTile& tile, Index head) {
        dropout_.start(row, head, tile);
        dq_.clear();
        std::fill_n(lse_, kQueryTile, kInfinity);  // makes every weight of a query that sees nothing 0
        std::fill_n(mean_dweight_, kQueryTile, 0.f);
        for (Index i = 0; i < tile.queries.size(); i++) {
            const Index query = tile.queries.first + i, at = block_.query_row(row, query, head);
            const Index ahead = block_.query_row(row, std::min(query + kRowsAhead, block_.queries - 1), head);
            const Index dim = block_.dim, value_dim = block_.value_dim;
            block_.q.prefetch(ahead * dim, dim);
            for (const Input& input : {block_.dout, block_.final_out}) input.prefetch(ahead * value_dim, value_dim);
            float *q = q_rows_[i], *dout = dout_rows_[i], out[kMaxDim];
            block_.q.read(at * dim, dim, q);
            block_.dout.read(at * value_dim, value_dim, dout);
            block_.final_out.read(at * value_dim, value_dim, out);
            std::fill(out + value_dim, out + dout_rows_.width, 0.f);
            Vec products = {};
            for (Index d = 0; d < dout_rows_.width; d += kLanes) products += load(out + d) * load(dout + d);
            mean_dweight_[i] = sum_lanes(products);
            const float lse = block_.lse[block_.lse_offset(row, query, head)];
            if (lse != -kInfinity) lse_[i] = lse / kLn2;
        }
        scores_.start(tile, head, q_rows_);
        dout_.read(dout_rows_, tile);
        if constexpr (kPairs) {
            dout_.pair_up();
            for (const QueryRows* rows : {&q_rows_, &dout_rows_}) {
                pair_rows(rows->from(0), {0, tile.queries.size()}, rows->width, rows->from(0));
            }
        }
    }

    // Fills one panel's columns of the weights and of the scores' gradient, and adds its part of dq.
    void differentiate(const QueryTile& tile, Index panel, Index slot, Range tile_keys) {
        Matrix weights{weights_ + panel * kPanel, kTilePitch}, dscores{dscores_ + panel * kPanel, kTilePitch};
        const Range keys = tile.seen[slot][panel].keys;
        if (keys.size() < tile_keys.size()) {  // a neighbouring panel may see the keys that this one skips
            for (Index key = 0; key < tile_keys.size(); key++) {
                UNROLL for (Index i = 0; i < kPanel; i += kLanes) store(weights[key] + i, Vec{});
                UNROLL for (Index i = 0; i < kPanel; i += kLanes) store(dscores[key] + i, Vec{});
            }
        }
        if (keys.empty()) return;
        weights = weights.from(keys.first - tile_keys.first), dscores = dscores.from(keys.first - tile_keys.first);
        scores_.compute(panel, tile.seen[slot][panel], slab_.k, slot, weights);
        slab_.v.dot(slot, keys, dout_, panel, dscores);
        if (dropout_.active()) {
            through_softmax<true>(panel, keys, weights, dscores);
        } else {
            through_softmax<false>(panel, keys, weights, dscores);
        }
        slab_.k.add_weighted(slot, keys, dscores, dq_[panel]);
    }

    // Scores become weights, and the weights' gradient becomes that of the scores.
    template <bool kDropout>
    void through_softmax(Index panel, Range keys, Matrix weights, Matrix dscores) const {
        for (Index i = 0; i < kPanel; i += kLanes) {
            const Index query = panel * kPanel + i;
            const Vec lse = load(lse_ + query), mean = load(mean_dweight_ + query);
            for_each_power(
                keys.size(), [&](Index key) { return load(weights[key] + i) - lse; },
                [&](Index key, Vec probability) {
                    const Vec kept = kDropout ? dropout_.factors(keys.first + key, query) : splat(1);
                    store(weights[key] + i, probability * kept);
                    store(dscores[key] + i, probability * (load(dscores[key] + i) * kept - mean));
                });
        }
    }

    void sum_over_queries(const QueryTile& tile, Index slot, Range keys) {
        for (Index first = keys.first; first < keys.stop; first += kStrip) {
            const Range strip = Range{first, first + kStrip} & keys;
            Range readers;
            for (Index panel = 0; panel < tile.panels(); panel++) {
                if ((tile.seen[slot][panel].keys & strip).empty()) continue;
                readers = readers | Range{panel * kPanel, (panel + 1) * kPanel};
            }
            readers = readers & Range{0, tile.queries.size()};
            if (readers.empty()) continue;
            const auto add = [&](float* by_key, const QueryRows& by_query, const SlabRows& sums) {
                Matrix left = Matrix{by_key, kTilePitch}.from(first - keys.first, readers.first);
                alignas(64) float paired[kPairs ? kStrip * kQueryTile / 2 : 1];
                if constexpr (kPairs) {
                    pair_columns(left, strip.size(), round_up(readers.size(), kLanes), {paired, kQueryTile / 2});
                    left = {paired, kQueryTile / 2};
                }
                const Range depth = kPairs ? pairs_of(readers) : readers;
                multiply<kPairs, Left::kPlain>(left, by_query.from(depth.first), sums.from(slot, first), strip.size(),
                                               by_query.width, depth.size(), Result::kAdd);
            };
            add(weights_, dout_rows_, dv_);
            add(dscores_, q_rows_, dk_);
        }
    }

    void sum_diagonals(const QueryTile& tile, Range keys, float* dbias) const {
        Diagonals sums(block_, tile, keys);
        for (Index key = keys.first; key < keys.stop; key++) {
            const float* row = dscores_ + (key - keys.first) * kTilePitch;
            float* to = sums.of_key(key);
            for (Index i = 0; i < tile.queries.size(); i += kLanes) store(to + i, load(to + i) + load(row + i));
        }
        sums.add_to(dbias);
    }

    void write_query_gradients(Index row, const QueryTile& tile, Index head) const {
        const float scale = block_.scale;
        dq_.write(q_rows_, tile);  // whose own values have been used
        for (Index i = 0; i < tile.queries.size(); i++) {
            const Index query = tile.queries.first + i, ahead = std::min(query + kRowsAhead, tile.queries.stop - 1);
            prefetch(block_.dq + block_.query_row(row, ahead, head) * block_.dim, block_.dim);
            float* dq = block_.dq + block_.query_row(row, query, head) * block_.dim;
            const float* sums = q_rows_[i];
            for (Index d = 0; d < block_.dim; d++) dq[d] += sums[d] * scale;
        }
    }

    void write_key_gradients(const Share& share) const {
        const float scale = block_.scale;
        const Index dim = block_.dim, value_dim = block_.value_dim;
        for (Index slot = 0; slot < slab_.count; slot++) {
            for (Index key = slab_.tiles[slot].first; key < slab_.tiles[slot].stop; key++) {
                const Index at = block_.key_row(share.row, key, share.kv_head);
                const Index ahead =
                    block_.key_row(share.row, std::min(key + kRowsAhead, block_.keys - 1), share.kv_head);
                prefetch(block_.dk + ahead * dim, dim);
                prefetch(block_.dv + ahead * value_dim, value_dim);
                const float *dk = dk_.from(slot, key)[0], *dv = dv_.from(slot, key)[0];
                for (Index d = 0; d < dim; d++) block_.dk[at * dim + d] += dk[d] * scale;
                for (Index d = 0; d < value_dim; d++) block_.dv[at * value_dim + d] += dv[d];
            }
        }
    }

    const Attention& block_;
    Slab<kPairs> slab_;
    SlabRows dk_, dv_;
    Scores<kPairs> scores_;
    Dropout dropout_;
    Panels dout_, dq_;
    QueryRows q_rows_, dout_rows_;
    Scratch weights_, dscores_;  // [key, query]
    float lse_[kQueryTile], mean_dweight_[kQueryTile];
};

// A head's query tiles and key tiles are each dealt into `shares` hands. In every round each query hand meets another
// key hand, so no two threads add to the same row, and the order of all sums is fixed.
template <bool kPairs = kHasPairs>
void attend_backward(const Attention& block, Index allowed_threads) {
    if (kPairs && !takes_pairs(block)) return attend_backward<false>(block, allowed_threads);
    const Index threads = threads_for(block, allowed_threads), shares = shares_per_head(block, threads);
    const Index tasks = block.batch * block.kv_heads * shares, bias_size = block.heads * block.distances();
    std::vector<BackwardWorker<kPairs>> workers;
    for (Index thread = 0; thread < std::min(threads, tasks); thread++) workers.emplace_back(block);
    std::vector<float> dbias(block.dbias ? block.batch * shares * bias_size : 0);
    for (Index round = 0; round < shares; round++) {
        parallel_for(tasks, threads, [&](Index task, Index thread) {
            const Index hand = task % shares, row = task / shares / block.kv_heads;
            const Share share{row, task / shares % block.kv_heads, hand, shares, (hand + round) % shares, shares};
            workers[thread].run(share, block.dbias ? &dbias[(row * shares + hand) * bias_size] : nullptr);
        });
    }
    for (std::size_t part = 0; part < dbias.size(); part += bias_size) {
        for (Index i = 0; i < bias_size; i++) block.dbias[i] += dbias[part + i];
    }
}
