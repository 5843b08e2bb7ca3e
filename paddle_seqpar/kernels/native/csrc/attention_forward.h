// Adds a block of keys into the running output and log-sum-exp, by an online softmax that starts from them.
#pragma once

#include "attention_scores.h"

template <bool kPairs>
class ForwardWorker {
  public:
    explicit ForwardWorker(const Attention& block)
        : block_(block),
          slab_(block),
          scores_(block),
          dropout_(block),
          q_rows_(block.dim),
          out_rows_(block.value_dim),
          out_(block.value_dim),
          weights_(kKeyTile * kPanel) {}

    void run(const Share& share) {
        slab_.for_each(block_, share, [&] {
            slab_.for_each_reader(block_, share, [&](const QueryTile& tile, Index head) {
                read_state(share.row, tile, head);
                Lookahead soon[] = {{block_, block_.q, block_.dim, share.row, head, tile.following},
                                    {block_, floats(block_.out), block_.value_dim, share.row, head, tile.following}};
                for (Index slot = 0; slot < slab_.count; slot++) {
                    for (Index panel = 0; panel < tile.panels(); panel++) {
                        if (tile.seen[slot][panel].keys.empty()) continue;
                        for (Lookahead& rows : soon) rows.step();
                        attend(panel, slot, tile.seen[slot][panel]);
                    }
                }
                write_state(share.row, tile, head);
            });
        });
    }

  private:
    // A normalised output is a weighted sum whose weights add up to 1 when the log-sum-exp is taken as the peak.
    void read_state(Index row, const QueryTile& tile, Index head) {
        dropout_.start(row, head, tile);
        std::fill_n(peak_, kQueryTile, kLowest);
        std::fill_n(total_, kQueryTile, 0.f);
        for (Index i = 0; i < tile.queries.size(); i++) {
            const Index query = tile.queries.first + i, at = block_.query_row(row, query, head);
            const Index ahead = block_.query_row(row, std::min(query + kRowsAhead, block_.queries - 1), head);
            block_.q.prefetch(ahead * block_.dim, block_.dim);
            prefetch(block_.out + ahead * block_.value_dim, block_.value_dim);
            block_.q.read(at * block_.dim, block_.dim, q_rows_[i]);
            floats(block_.out).read(at * block_.value_dim, block_.value_dim, out_rows_[i]);
            const float lse = block_.lse[block_.lse_offset(row, query, head)];
            if (lse != -kInfinity) peak_[i] = lse / kLn2, total_[i] = 1;
        }
        scores_.start(tile, head, q_rows_);
        out_.read(out_rows_, tile);
    }

    void attend(Index panel, Index slot, Seen seen) {
        const Range keys = seen.keys;
        const Matrix weights{weights_, kPanel};
        scores_.compute(panel, seen, slab_.k, slot, weights);
        soften(panel, keys.size());
        if (dropout_.active()) drop(panel, keys);
        slab_.v.add_weighted(slot, keys, weights, out_[panel]);
    }

    // Turns scores into weights relative to the new peak, and rescales what was summed under the old one.
    void soften(Index panel, Index count) {
        const Matrix weights{weights_, kPanel}, out = out_[panel];
        for (Index i = 0; i < kPanel; i += kLanes) {
            float *peak = peak_ + panel * kPanel + i, *total = total_ + panel * kPanel + i;
            Vec peaks[4] = {load(peak), load(peak), load(peak), load(peak)};  // four chains hide the latency
            Index key = 0;
            for (; key + 4 <= count; key += 4) {
                UNROLL for (int j = 0; j < 4; j++) peaks[j] = max(peaks[j], load(weights[key + j] + i));
            }
            for (; key < count; key++) peaks[0] = max(peaks[0], load(weights[key] + i));
            const Vec new_peak = max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3]));
            const Vec shrink = exp2(load(peak) - new_peak);
            Vec sum = {};
            for_each_power(
                count, [&](Index key) { return load(weights[key] + i) - new_peak; },
                [&](Index key, Vec weight) { store(weights[key] + i, weight), sum += weight; });
            store(peak, new_peak);
            store(total, load(total) * shrink + sum);
            if (sum_lanes(1.f - shrink) == 0) continue;  // peaks soon stop rising
            for (Index d = 0, dim = block_.value_dim; d < dim; d++) store(out[d] + i, load(out[d] + i) * shrink);
        }
    }

    void drop(Index panel, Range keys) {
        for (Index key = keys.first; key < keys.stop; key++) {
            float* row = weights_ + (key - keys.first) * kPanel;
            UNROLL for (Index i = 0; i < kPanel; i += kLanes) {
                store(row + i, load(row + i) * dropout_.factors(key, panel * kPanel + i));
            }
        }
    }

    void write_state(Index row, const QueryTile& tile, Index head) const {
        out_.write(out_rows_, tile);
        for (Index i = 0; i < tile.queries.size(); i++) {
            if (total_[i] == 0) continue;
            const Index query = tile.queries.first + i;
            float* out = block_.out + block_.query_row(row, query, head) * block_.value_dim;
            const float *sums = out_rows_[i], share = 1 / total_[i];
            for (Index d = 0; d < block_.value_dim; d++) out[d] = sums[d] * share;
            block_.lse[block_.lse_offset(row, query, head)] = peak_[i] * kLn2 + std::log(total_[i]);
        }
    }

    const Attention& block_;
    Slab<kPairs> slab_;
    Scores<kPairs> scores_;
    Dropout dropout_;
    QueryRows q_rows_, out_rows_;
    Panels out_;
    Scratch weights_;  // [key, query of a panel]
    float peak_[kQueryTile], total_[kQueryTile];
};

template <bool kPairs = kHasPairs>
void attend_forward(const Attention& block, Index allowed_threads) {
    if (kPairs && !takes_pairs(block)) return attend_forward<false>(block, allowed_threads);
    const Index threads = threads_for(block, allowed_threads), shares = shares_per_head(block, threads);
    const Index tasks = block.batch * block.kv_heads * shares;
    std::vector<ForwardWorker<kPairs>> workers;
    for (Index thread = 0; thread < std::min(threads, tasks); thread++) workers.emplace_back(block);
    parallel_for(tasks, threads, [&](Index task, Index thread) {
        const Index head = task / shares;
        workers[thread].run({head / block.kv_heads, head % block.kv_heads, task % shares, shares, 0, 1});
    });
}
