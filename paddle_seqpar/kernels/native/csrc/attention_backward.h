// Adds a block's share into the gradients, recomputing its probabilities from the final log-sum-exp.
#pragma once

#include "attention_scores.h"

class BackwardWorker {
  public:
    explicit BackwardWorker(const Attention& block)
        : block_(block),
          width_(round_up(block.dim, kLanes)),
          pitch_(pitch_for(block.dim)),
          slab_(block),
          dk_(block),
          dv_(block),
          scores_(block),
          dropout_(block),
          dout_(block.dim),
          dq_(block.dim),
          q_rows_(kQueryTile * pitch_),
          dout_rows_(kQueryTile * pitch_),
          weights_(kKeyTile * kTilePitch),
          dscores_(kKeyTile * kTilePitch) {
        std::fill_n(&q_rows_[0], kQueryTile * pitch_, 0.f);
        std::fill_n(&dout_rows_[0], kQueryTile * pitch_, 0.f);
    }

    // `dbias` is [heads, distances] or null; no other thread writes to this share's heads of it.
    void run(const Share& share, float* dbias) {
        slab_.for_each(block_, share, [&] {
            clear_key_gradients();
            slab_.for_each_reader(block_, share, [&](const QueryTile& tile, Index head) {
                read_queries(share.row, tile, head);
                for (Index slot = 0; slot < slab_.count; slot++) {
                    const Range keys = slab_.tiles[slot] & tile.seen;
                    if (keys.empty()) continue;
                    for (Index panel = 0; panel < tile.panels(); panel++) differentiate(tile, panel, slot, keys);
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
        scores_.start(tile, head);
        dropout_.start(row, head, tile);
        dq_.clear();
        if (tile.queries.size() < kQueryTile) dout_.clear();
        std::fill_n(lse_, kQueryTile, kInfinity);  // makes every weight of a query that sees nothing 0
        std::fill_n(mean_dweight_, kQueryTile, 0.f);
        for (Index i = 0; i < tile.queries.size(); i++) {
            const Index query = tile.queries.first + i, offset = block_.query_offset(row, query, head);
            const Index ahead = block_.query_offset(row, std::min(query + kRowsAhead, block_.queries - 1), head);
            for (const Input& input : {block_.q, block_.dout, block_.final_out}) input.prefetch(ahead, block_.dim);
            float *q = q_rows_ + i * pitch_, *dout = dout_rows_ + i * pitch_, out[kMaxDim];
            block_.q.read(offset, block_.dim, q);
            block_.dout.read(offset, block_.dim, dout);
            block_.final_out.read(offset, block_.dim, out);
            std::fill(out + block_.dim, out + width_, 0.f);
            scores_.put_query(i, q);
            dout_.put(i, dout);
            Vec products = {};
            for (Index d = 0; d < width_; d += kLanes) products += load(out + d) * load(dout + d);
            mean_dweight_[i] = sum_lanes(products);
            const float lse = block_.lse[block_.lse_offset(row, query, head)];
            if (lse != -kInfinity) lse_[i] = lse / kLn2;
        }
    }

    // Fills one panel's columns of the weights and of the scores' gradient, and adds its part of dq.
    void differentiate(const QueryTile& tile, Index panel, Index slot, Range tile_keys) {
        Matrix weights{weights_ + panel * kPanel, kTilePitch}, dscores{dscores_ + panel * kPanel, kTilePitch};
        const Range keys = tile_keys & tile.seen_by_any[panel];
        if (keys.size() < tile_keys.size()) {  // a neighbouring panel may see the keys that this one skips
            for (Index key = 0; key < tile_keys.size(); key++) {
                UNROLL for (Index i = 0; i < kPanel; i += kLanes) store(weights[key] + i, Vec{});
                UNROLL for (Index i = 0; i < kPanel; i += kLanes) store(dscores[key] + i, Vec{});
            }
        }
        if (keys.empty()) return;
        weights = weights.from(keys.first - tile_keys.first), dscores = dscores.from(keys.first - tile_keys.first);
        const Matrix k = slab_.k.from(slot, keys.first), v = slab_.v.from(slot, keys.first);
        scores_.compute(panel, keys, k, weights);
        multiply<Left::kPlain>(v, dout_[panel], dscores, keys.size(), kPanel, block_.dim, Result::kSet);
        if (dropout_.active()) {
            through_softmax<true>(panel, keys, weights, dscores);
        } else {
            through_softmax<false>(panel, keys, weights, dscores);
        }
        multiply<Left::kTransposed>(k, dscores, dq_[panel], block_.dim, kPanel, keys.size(), Result::kAdd);
    }

    // Scores become weights, and the weights' gradient becomes that of the scores.
    template <bool kDropout>
    void through_softmax(Index panel, Range keys, Matrix weights, Matrix dscores) const {
        for (Index i = 0; i < kPanel; i += kLanes) {
            const Index query = panel * kPanel + i;
            const Vec lse = load(lse_ + query), mean = load(mean_dweight_ + query);
            for (Index key = 0; key < keys.size(); key++) {
                const Vec probability = exp2(load(weights[key] + i) - lse);
                const Vec kept = kDropout ? dropout_.factors(keys.first + key, query) : splat(1);
                store(weights[key] + i, probability * kept);
                store(dscores[key] + i, probability * (load(dscores[key] + i) * kept - mean));
            }
        }
    }

    void sum_over_queries(const QueryTile& tile, Index slot, Range keys) {
        for (Index first = keys.first; first < keys.stop; first += kStrip) {
            const Range strip = Range{first, first + kStrip} & keys;
            Range readers;
            for (Index panel = 0; panel < tile.panels(); panel++) {
                if ((tile.seen_by_any[panel] & strip).empty()) continue;
                readers = readers | Range{panel * kPanel, (panel + 1) * kPanel};
            }
            readers = readers & Range{0, tile.queries.size()};
            if (readers.empty()) continue;
            const auto add = [&](float* by_key, float* by_query, const SlabRows& sums) {
                const Matrix left = Matrix{by_key, kTilePitch}.from(first - keys.first, readers.first);
                const Matrix right = Matrix{by_query, pitch_}.from(readers.first);
                multiply<Left::kPlain>(left, right, sums.from(slot, first), strip.size(), width_, readers.size(),
                                       Result::kAdd);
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
        for (Index i = 0; i < tile.queries.size(); i++) {
            const Index query = tile.queries.first + i, ahead = std::min(query + kRowsAhead, tile.queries.stop - 1);
            prefetch(block_.dq + block_.query_offset(row, ahead, head), block_.dim);
            float* dq = block_.dq + block_.query_offset(row, query, head);
            const float* sums = &dq_.at(i, 0);
            for (Index d = 0; d < block_.dim; d++) dq[d] += sums[d * kPanel] * scale;
        }
    }

    void clear_key_gradients() const {
        for (Index slot = 0; slot < slab_.count; slot++) {
            const Range keys = slab_.tiles[slot];
            std::fill_n(dk_.from(slot, keys.first)[0], keys.size() * pitch_, 0.f);
            std::fill_n(dv_.from(slot, keys.first)[0], keys.size() * pitch_, 0.f);
        }
    }

    void write_key_gradients(const Share& share) const {
        const float scale = block_.scale;
        for (Index slot = 0; slot < slab_.count; slot++) {
            for (Index key = slab_.tiles[slot].first; key < slab_.tiles[slot].stop; key++) {
                const Index offset = block_.key_offset(share.row, key, share.kv_head);
                const Index ahead =
                    block_.key_offset(share.row, std::min(key + kRowsAhead, block_.keys - 1), share.kv_head);
                prefetch(block_.dk + ahead, block_.dim);
                prefetch(block_.dv + ahead, block_.dim);
                const float *dk = dk_.from(slot, key)[0], *dv = dv_.from(slot, key)[0];
                for (Index d = 0; d < block_.dim; d++) block_.dk[offset + d] += dk[d] * scale;
                for (Index d = 0; d < block_.dim; d++) block_.dv[offset + d] += dv[d];
            }
        }
    }

    const Attention& block_;
    Index width_, pitch_;  // of a head's row: in whole vectors, and in memory
    Slab slab_;
    SlabRows dk_, dv_;
    Scores scores_;
    Dropout dropout_;
    Panels dout_, dq_;
    Scratch q_rows_, dout_rows_;  // [query, dim]
    Scratch weights_, dscores_;   // [key, query]
    float lse_[kQueryTile], mean_dweight_[kQueryTile];
};

// A head's query tiles and key tiles are each dealt into `shares` hands. In every round each query hand meets another
// key hand, so no two threads add to the same row, and the order of all sums is fixed.
inline void attend_backward(const Attention& block, Index allowed_threads) {
    const Index threads = threads_for(block, allowed_threads), shares = shares_per_head(block, threads);
    const Index tasks = block.batch * block.kv_heads * shares, bias_size = block.heads * block.distances();
    std::vector<BackwardWorker> workers;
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
