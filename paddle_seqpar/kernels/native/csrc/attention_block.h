// What the forward and the backward pass of attention share: the block, its tiles, and the scores.
//
// Scores are held transposed, as [key, query], in units of log2. Each query then has a vector lane of its own, so its
// softmax, key range and dropout need nothing from other lanes, and keys and values need no transposing.
#pragma once

#include <cmath>
#include <vector>

#include "arrays.h"
#include "multiply.h"
#include "threads.h"

constexpr Index kMaxDim = 256;
constexpr Index kQueryTile = 128;
constexpr Index kKeyTile = 96;
constexpr Index kSlabTiles = ceil_div(2048, kKeyTile);  // key tiles that a thread holds packed at once
constexpr Index kPanels = kQueryTile / kPanel;
constexpr Index kRowsAhead = 6;  // prefetch distance

// Mirrored by AttentionArguments in attention.py.
struct Attention {
    Input q, k, v, dout, final_out;
    float *out, *lse, *dq, *dk, *dv, *dbias;
    const float* bias;
    const std::int32_t* key_ranges;  // [range_rows, queries, 2]
    Index batch, queries, keys, heads, kv_heads, dim, range_rows;
    Index first_head, group_size, first_query_place, first_key_place;
    std::uint64_t dropout_key;
    double dropout, scale;

    Index query_offset(Index row, Index query, Index head) const {
        return ((row * queries + query) * heads + head) * dim;
    }
    Index key_offset(Index row, Index key, Index kv_head) const {
        return ((row * keys + key) * kv_heads + kv_head) * dim;
    }
    Index lse_offset(Index row, Index query, Index head) const { return (row * heads + head) * queries + query; }
    Index distances() const { return queries + keys - 1; }
    Index first_head_of(Index kv_head) const {
        return std::clamp<Index>(kv_head * group_size - first_head % group_size, 0, heads);
    }
};

struct Range {
    Index first = 0, stop = 0;

    bool empty() const { return stop <= first; }
    Index size() const { return stop - first; }
    Range operator&(Range other) const { return {std::max(first, other.first), std::min(stop, other.stop)}; }
    // The smallest range that holds both.
    Range operator|(Range other) const {
        if (empty() || other.empty()) return empty() ? other : *this;
        return {std::min(first, other.first), std::max(stop, other.stop)};
    }
};

// One thread's work: of one batch row and key/value head, every `stride`th tile from the given ones on.
struct Share {
    Index row, kv_head, first_query_tile, query_stride, first_key_tile, key_stride;
};

// How many shares to cut each key/value head into, so that every thread has some.
inline Index shares_per_head(const Attention& block, Index threads) {
    const Index wanted = ceil_div(2 * threads, block.batch * block.kv_heads);
    return std::min({wanted, threads, ceil_div(block.queries, kQueryTile)});
}

inline Index threads_for(const Attention& block, Index allowed) {
    return threads_for(2.0 * block.batch * block.heads * block.queries * block.keys * block.dim, allowed);
}

// Which keys a tile's queries see.
struct QueryTile {
    Range queries;
    Range seen;                                        // by any query
    Range seen_by_any[kPanels], seen_by_all[kPanels];  // for each panel
    std::int32_t first[kQueryTile], stop[kQueryTile];

    QueryTile(const Attention& block, Index row, Index tile)
        : queries{tile * kQueryTile, std::min(block.queries, (tile + 1) * kQueryTile)} {
        const std::int32_t* ranges = block.key_ranges + (row % block.range_rows * block.queries + queries.first) * 2;
        for (Index i = 0; i < kQueryTile; i++) {
            const Range own = i < queries.size() ? Range{ranges[2 * i], ranges[2 * i + 1]} : Range{};
            first[i] = own.first, stop[i] = own.stop;
            seen = seen | own;
            seen_by_any[i / kPanel] = seen_by_any[i / kPanel] | own;
            seen_by_all[i / kPanel] = i % kPanel ? seen_by_all[i / kPanel] & own : own;
        }
    }

    Index panels() const { return ceil_div(queries.size(), kPanel); }
    bool sees_any(Index i) const { return first[i] < stop[i]; }
};

// A query tile's rows, transposed: [panel, dim, kPanel].
class Panels {
  public:
    explicit Panels(Index dim) : dim_(dim), data_(kQueryTile * dim) {}

    Matrix operator[](Index panel) const { return {data_ + panel * dim_ * kPanel, kPanel}; }
    float& at(Index query, Index d) const { return (*this)[query / kPanel][d][query % kPanel]; }
    void clear() const { std::fill_n(&data_[0], kQueryTile * dim_, 0.f); }
    void put(Index query, const float* row, float factor = 1) const {
        float* column = &at(query, 0);
        for (Index d = 0; d < dim_; d++) column[d * kPanel] = row[d] * factor;
    }

  private:
    Index dim_;
    Scratch data_;
};

// Rows of keys, values or their gradients, for the key tiles of one slab.
class SlabRows {
  public:
    explicit SlabRows(const Attention& block)
        : pitch_(pitch_for(block.dim)), data_(std::min(kSlabTiles * kKeyTile, block.keys) * pitch_) {}

    // The rows from `key` on, which lies in the slab's tile `slot`.
    Matrix from(Index slot, Index key) const { return {data_ + (slot * kKeyTile + key % kKeyTile) * pitch_, pitch_}; }

  private:
    Index pitch_;
    Scratch data_;
};

// The packed keys and values that a thread works on. All query heads of a group reuse them.
struct Slab {
    SlabRows k, v;
    Range tiles[kSlabTiles];
    Index count = 0;

    explicit Slab(const Attention& block) : k(block), v(block) {}

    Range keys() const { return {tiles[0].first, tiles[count - 1].stop}; }

    // Packs each slab of the share's visible keys in turn, and calls work() on it.
    template <class Work>
    void for_each(const Attention& block, const Share& share, Work work) {
        Range seen;
        for (Index tile = share.first_query_tile; tile * kQueryTile < block.queries; tile += share.query_stride) {
            seen = seen | QueryTile(block, share.row, tile).seen;
        }
        for (Index tile = share.first_key_tile; tile * kKeyTile < seen.stop;) {
            for (count = 0; count < kSlabTiles && tile * kKeyTile < seen.stop; tile += share.key_stride) {
                tiles[count] = Range{tile * kKeyTile, (tile + 1) * kKeyTile} & seen;
                if (!tiles[count].empty()) pack(block, share, count++);
            }
            if (count) work();
        }
    }

    // Calls work(queries, head) for each of the share's query tiles that can see this slab.
    template <class Work>
    void for_each_reader(const Attention& block, const Share& share, Work work) const {
        for (Index tile = share.first_query_tile; tile * kQueryTile < block.queries; tile += share.query_stride) {
            const QueryTile queries(block, share.row, tile);
            if ((queries.seen & keys()).empty()) continue;
            const Index stop = block.first_head_of(share.kv_head + 1);
            for (Index head = block.first_head_of(share.kv_head); head < stop; head++) work(queries, head);
        }
    }

  private:
    void pack(const Attention& block, const Share& share, Index slot) {
        for (Index key = tiles[slot].first; key < tiles[slot].stop; key++) {
            const Index ahead = block.key_offset(share.row, std::min(key + kRowsAhead, block.keys - 1), share.kv_head);
            block.k.prefetch(ahead, block.dim);
            block.v.prefetch(ahead, block.dim);
            block.k.read(block.key_offset(share.row, key, share.kv_head), block.dim, k.from(slot, key)[0]);
            block.v.read(block.key_offset(share.row, key, share.kv_head), block.dim, v.from(slot, key)[0]);
        }
    }
};
