// What the forward and the backward pass of attention share: the block, its tiles, and the scores.
//
// Scores are held transposed, as [key, query], in units of log2. Each query then has a vector lane of its own, so its
// softmax, mask and dropout need nothing from other lanes, and keys and values need no transposing.
#pragma once

#include <cmath>
#include <vector>

#include "buffers.h"
#include "threads.h"
#include "transpose.h"

constexpr Index kMaxDim = 256;
constexpr Index kQueryTile = 128;
constexpr Index kKeyTile = 96;
constexpr Index kSlabTiles = ceil_div(2048, kKeyTile);  // key tiles that a thread holds packed at once
constexpr Index kPanels = kQueryTile / kPanel;
constexpr Index kMostRuns = 3;   // of queries that see one key
constexpr Index kRowsAhead = 6;  // prefetch distance

// Mirrored by AttentionArguments in attention.py.
struct Attention {
    Input q, k, v, dout, final_out;
    float *out, *lse, *dq, *dk, *dv, *dbias;
    const float* bias;
    const std::int32_t *first, *stop;  // [mask_rows, mask_heads, runs, keys]: the runs of queries that see each key
    Index batch, queries, keys, heads, kv_heads, dim, value_dim, mask_rows, mask_heads, runs;
    Index first_head, group_size, first_query_place, first_key_place;
    std::uint64_t dropout_key;
    double dropout, scale;

    // These count rows of `dim` elements in q and k, and of `value_dim` in v and the output.
    Index query_row(Index row, Index query, Index head) const { return (row * queries + query) * heads + head; }
    Index key_row(Index row, Index key, Index kv_head) const { return (row * keys + key) * kv_heads + kv_head; }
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
    bool holds(Range other) const { return first <= other.first && other.stop <= stop; }
    Range operator&(Range other) const { return {std::max(first, other.first), std::min(stop, other.stop)}; }
    // The smallest range that holds both.
    Range operator|(Range other) const {
        if (empty() || other.empty()) return empty() ? other : *this;
        return {std::min(first, other.first), std::max(stop, other.stop)};
    }
};

// The pairs that hold these rows. Rows 2n and 2n + 1 make pair n.
inline Range pairs_of(Range rows) { return {rows.first / 2, (rows.stop + 1) / 2}; }

// Pairs the rows up; one without a partner gets zeros. Each matrix starts at its own first row.
inline void pair_rows(Matrix from, Range rows, Index width, Matrix to) {
    const Range pairs = pairs_of(rows);
    for (Index pair = pairs.first; pair < pairs.stop; pair++) {
        const Index low = 2 * pair - rows.first, high = low + 1;
        for (Index i = 0; i < width; i += kLanes) {
            const Vec lows = low < 0 ? Vec{} : load(from[low] + i);
            store(to[pair - pairs.first] + i, lane_by_lane(lows, high < rows.size() ? load(from[high] + i) : Vec{}));
        }
    }
}

// Pairs up the neighbours in each row, whose width is a multiple of kLanes.
inline void pair_columns(Matrix from, Index rows, Index width, Matrix to) {
    for (Index row = 0; row < rows; row++) {
        for (Index i = 0; i < width; i += 2 * kLanes) {
            const Vec second = i + kLanes < width ? load(from[row] + i + kLanes) : Vec{};
            store(to[row] + i / 2, end_to_end(load(from[row] + i), second));
        }
    }
}

// Whether to multiply in bfloat16, as a GPU does: the weights and the scores' gradient are then rounded to it.
inline bool takes_pairs(const Attention& block) {
    for (const Input& input : {block.q, block.k, block.v}) {
        if (input.type != Type::kBfloat16) return false;
    }
    return kHasPairs && block.dim % kLanes == 0 && block.value_dim % kLanes == 0;
}

// One thread's work: of one batch row and key/value head, every `stride`th tile from the given ones on.
struct Share {
    Index row, kv_head, first_query_tile, query_stride, first_key_tile, key_stride;
};

// How many shares to cut each key/value head into, so that every thread has some, and none waits long for a slow one.
inline Index shares_per_head(const Attention& block, Index threads) {
    const Index heads = block.batch * block.kv_heads;
    const Index wanted = std::max<Index>(ceil_div(2 * threads, heads), heads < 8 * threads ? 2 : 1);
    return std::min({wanted, threads, ceil_div(block.queries, kQueryTile)});
}

inline Index threads_for(const Attention& block, Index allowed) {
    const double pairs = 1.0 * block.batch * block.heads * block.queries * block.keys;
    return threads_for(pairs * (block.dim + block.value_dim), allowed);
}

// The mask of one batch row and head.
class Mask {
  public:
    Mask() = default;
    Mask(const Attention& block, Index row, Index head) : runs(block.runs), keys_(block.keys) {
        const Index offset = (row % block.mask_rows * block.mask_heads + head % block.mask_heads) * runs * keys_;
        first_ = block.first + offset, stop_ = block.stop + offset;
    }

    Range readers(Index key, Index run) const { return {first_[run * keys_ + key], stop_[run * keys_ + key]}; }

    // `keys`, less those at either end that none of `queries` sees.
    Range trimmed(Range keys, Range queries) const {
        while (!keys.empty() && !is_seen(keys.first, queries)) keys.first++;
        while (!keys.empty() && !is_seen(keys.stop - 1, queries)) keys.stop--;
        return keys;
    }

    Index runs = 0;

  private:
    bool is_seen(Index key, Range queries) const {
        for (Index run = 0; run < runs; run++) {
            if (!(readers(key, run) & queries).empty()) return true;
        }
        return false;
    }

    Index keys_ = 0;
    const std::int32_t *first_ = nullptr, *stop_ = nullptr;
};

// The keys of a tile that a panel of queries works on.
struct Seen {
    Range keys;
    bool by_all = false;  // then no score needs hiding
};

// Which queries see any key of a tile, and which see all. Most panels need no look at single keys.
class Readers {
  public:
    Readers() = default;
    Readers(const Mask& mask, Range keys) : keys_(keys) {
        for (Index run = 0; run < mask.runs; run++) {
            of_all_[run] = mask.readers(keys.first, run);
            for (Index key = keys.first; key < keys.stop; key++) {
                of_any_[run] = of_any_[run] | mask.readers(key, run);
                of_all_[run] = of_all_[run] & mask.readers(key, run);
            }
        }
    }

    Seen seen_by(const Mask& mask, Range queries) const {
        bool any = false;
        for (Index run = 0; run < mask.runs; run++) {
            if (of_all_[run].holds(queries)) return {keys_, true};
            any |= !(of_any_[run] & queries).empty();
        }
        return {any ? mask.trimmed(keys_, queries) : Range{}};
    }

  private:
    Range keys_, of_any_[kMostRuns], of_all_[kMostRuns];
};

// A tile of one head's queries, and what each of its panels sees of each tile of a slab.
struct QueryTile {
    Range queries, following;  // the second are those of the share's next tile
    Mask mask;
    Seen seen[kSlabTiles][kPanels];

    Index panels() const { return ceil_div(queries.size(), kPanel); }
    Range panel(Index number) const {
        return Range{queries.first + number * kPanel, queries.first + (number + 1) * kPanel} & queries;
    }
    Range seen_by_any(Index slot) const {
        Range keys;
        for (Index number = 0; number < panels(); number++) keys = keys | seen[slot][number].keys;
        return keys;
    }
};

// Brings some queries' rows of a tensor into the cache, one at each step. Asked for at once, they would be waited for.
class Lookahead {
  public:
    Lookahead(const Attention& block, Input tensor, Index dim, Index row, Index head, Range queries)
        : tensor_(tensor),
          dim_(dim),
          stride_(block.heads * dim),
          offset_(block.query_row(row, queries.first, head) * dim),
          left_(queries.size()) {}

    void step() {
        if (left_-- > 0) tensor_.prefetch<kSecondCache>(offset_, dim_);
        offset_ += stride_;
    }

  private:
    Input tensor_;
    Index dim_, stride_, offset_, left_;
};

// A query tile's rows, each filled up with zeros to whole vectors.
struct QueryRows : Buffer {
    Index width;

    explicit QueryRows(Index dim) : Buffer(kQueryTile, dim), width(round_up(dim, kLanes)) { clear(kQueryTile); }

    // The last panel is computed whole, so its spare lanes must hold numbers.
    void clear_past(Index queries) const { std::fill((*this)[queries], (*this)[round_up(queries, kPanel)], 0.f); }
};

// The same, transposed: [panel, dim, kPanel].
class Panels {
  public:
    explicit Panels(Index dim) : dim_(round_up(dim, kLanes)), data_(kQueryTile * dim_) { clear(); }

    Matrix operator[](Index panel) const { return {data_ + panel * dim_ * kPanel, kPanel}; }
    void clear() const { std::fill_n(&data_[0], kQueryTile * dim_, 0.f); }
    void read(const QueryRows& rows, const QueryTile& tile) const {
        rows.clear_past(tile.queries.size());
        for (Index n = 0; n < tile.panels(); n++) transpose_into((*this)[n], rows.from(n * kPanel), kPanel, dim_);
    }
    void write(const QueryRows& rows, const QueryTile& tile) const {
        for (Index n = 0; n < tile.panels(); n++) transpose_into(rows.from(n * kPanel), (*this)[n], dim_, kPanel);
    }
    void scale(const QueryTile& tile, float factor) const {
        for (Index i = 0; i < tile.panels() * dim_ * kPanel; i += kLanes) store(data_ + i, load(data_ + i) * factor);
    }
    // In place, as the right side of products along the dimension.
    void pair_up() const { pair_rows((*this)[0], {0, kPanels * dim_}, kPanel, (*this)[0]); }
    Matrix paired(Index panel) const { return (*this)[0].from(panel * dim_ / 2); }

  private:
    Index dim_;
    Scratch data_;
};

// Rows of keys, values or their gradients, for the key tiles of one slab.
class SlabRows {
  public:
    SlabRows(const Attention& block, Index dim)
        : pitch_(dim ? pitch_for(dim) : 0), data_(std::min(kSlabTiles * kKeyTile, block.keys) * pitch_) {}

    // The rows from `key` on, which lies in the slab's tile `slot`.
    Matrix from(Index slot, Index key) const { return {data_ + (slot * kKeyTile + key % kKeyTile) * pitch_, pitch_}; }

    void clear(Index slot, Range keys) const { std::fill_n(from(slot, keys.first)[0], keys.size() * pitch_, 0.f); }

  private:
    Index pitch_;
    Scratch data_;
};

// A slab's keys or values, as the left side of products with a panel of queries.
template <bool kPairs>
class SlabOperand {
  public:
    SlabOperand(const Attention& block, Index dim)
        : rows(block, dim),
          dim_(dim),
          by_dim_(block, kPairs * dim / 2),
          by_key_(block, kPairs * dim),
          weights_(kPairs * kKeyTile / 2 * kPanel) {}

    // Call this when the `rows` of these keys are filled.
    void pack(Index slot, Range keys) const {
        if constexpr (kPairs) {
            pair_columns(rows.from(slot, keys.first), keys.size(), dim_, by_dim_.from(slot, keys.first));
            pair_rows(rows.from(slot, keys.first), keys, dim_, by_key_.from(slot, keys.first % kKeyTile / 2));
        }
    }

    // to[key, query] = rows[key, :] . panels[panel][:, query]
    void dot(Index slot, Range keys, const Panels& panels, Index panel, Matrix to) const {
        const Matrix left = (kPairs ? by_dim_ : rows).from(slot, keys.first);
        const Matrix right = kPairs ? panels.paired(panel) : panels[panel];
        multiply<kPairs, Left::kPlain>(left, right, to, keys.size(), kPanel, kPairs ? dim_ / 2 : dim_, Result::kSet);
    }

    // to[d, query] += the sum over keys of rows[key, d] * weights[key, query]
    void add_weighted(Index slot, Range keys, Matrix weights, Matrix to) const {
        Matrix left = rows.from(slot, keys.first);
        if constexpr (kPairs) {
            pair_rows(weights, keys, kPanel, {weights_, kPanel});
            left = by_key_.from(slot, keys.first % kKeyTile / 2), weights = {weights_, kPanel}, keys = pairs_of(keys);
        }
        multiply<kPairs, Left::kTransposed>(left, weights, to, dim_, kPanel, keys.size(), Result::kAdd);
    }

    SlabRows rows;

  private:
    Index dim_;
    SlabRows by_dim_, by_key_;
    Scratch weights_;
};

// The packed keys and values that a thread works on. All query heads of a group reuse them.
template <bool kPairs>
struct Slab {
    SlabOperand<kPairs> k, v;
    Range tiles[kSlabTiles];
    Index count = 0;

    explicit Slab(const Attention& block) : k(block, block.dim), v(block, block.value_dim) {}

    // Packs each slab of the share's visible keys in turn, and calls work() on it.
    template <class Work>
    void for_each(const Attention& block, const Share& share, Work work) {
        const Range heads = block.mask_heads > 1 ? heads_of(block, share) : Range{0, 1};
        for (Index tile = share.first_key_tile; tile * kKeyTile < block.keys;) {
            for (count = 0; count < kSlabTiles && tile * kKeyTile < block.keys; tile += share.key_stride) {
                const Range keys{tile * kKeyTile, std::min((tile + 1) * kKeyTile, block.keys)};
                tiles[count] = {};
                for (Index head = heads.first; head < heads.stop; head++) {
                    tiles[count] = tiles[count] | Mask(block, share.row, head).trimmed(keys, {0, block.queries});
                }
                if (!tiles[count].empty()) pack(block, share, count++);
            }
            if (count) work();
        }
    }

    // Calls work(queries, head) for each of the share's query tiles that sees any key of this slab.
    template <class Work>
    void for_each_reader(const Attention& block, const Share& share, Work work) const {
        const Range heads = heads_of(block, share);
        Readers readers[kSlabTiles];
        QueryTile tile;
        for (Index head = heads.first; head < heads.stop; head++) {
            if (head == heads.first || block.mask_heads > 1) {
                tile.mask = Mask(block, share.row, head);
                for (Index slot = 0; slot < count; slot++) readers[slot] = Readers(tile.mask, tiles[slot]);
            }
            for (Index number = share.first_query_tile; number * kQueryTile < block.queries;
                 number += share.query_stride) {
                tile.queries = queries_of(block, number);
                tile.following = queries_of(block, number + share.query_stride);
                bool sees_any = false;
                for (Index slot = 0; slot < count; slot++) {
                    for (Index panel = 0; panel < tile.panels(); panel++) {
                        tile.seen[slot][panel] = readers[slot].seen_by(tile.mask, tile.panel(panel));
                        sees_any |= !tile.seen[slot][panel].keys.empty();
                    }
                }
                if (sees_any) work(tile, head);
            }
        }
    }

  private:
    static Range queries_of(const Attention& block, Index tile) {
        return Range{tile * kQueryTile, (tile + 1) * kQueryTile} & Range{0, block.queries};
    }

    static Range heads_of(const Attention& block, const Share& share) {
        return {block.first_head_of(share.kv_head), block.first_head_of(share.kv_head + 1)};
    }

    void pack(const Attention& block, const Share& share, Index slot) {
        for (Index key = tiles[slot].first; key < tiles[slot].stop; key++) {
            const Index at = block.key_row(share.row, key, share.kv_head);
            const Index ahead = block.key_row(share.row, std::min(key + kRowsAhead, block.keys - 1), share.kv_head);
            block.k.prefetch(ahead * block.dim, block.dim);
            block.v.prefetch(ahead * block.value_dim, block.value_dim);
            block.k.read(at * block.dim, block.dim, k.rows.from(slot, key)[0]);
            block.v.read(at * block.value_dim, block.value_dim, v.rows.from(slot, key)[0]);
        }
        k.pack(slot, tiles[slot]);
        v.pack(slot, tiles[slot]);
    }
};
