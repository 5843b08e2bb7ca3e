// Scores of one query tile and head: the product, the bias by distance, the mask, and dropout's draws.
#pragma once

#include "attention_block.h"

// The hash of the portable kernel, for one value or a vector.
template <class T>
ALWAYS_INLINE T mix(T x) {
    x = (x ^ (x >> 16)) * 0x7feb352du;
    x = (x ^ (x >> 15)) * 0x846ca68bu;
    return x ^ (x >> 16);
}

class Dropout {
  public:
    explicit Dropout(const Attention& block)
        : block_(block),
          threshold_(static_cast<std::uint32_t>(std::min(block.dropout * 0x1p32, 0x1p32 - 1))),
          gain_(block.dropout < 1 ? 1 / (1 - block.dropout) : 0) {}

    bool active() const { return block_.dropout > 0; }

    void start(Index row, Index head, const QueryTile& tile) {
        if (!active()) return;
        const std::uint32_t low = block_.dropout_key, high = block_.dropout_key >> 32;
        const std::uint32_t model_head = block_.first_head + head;
        const std::uint32_t seed = mix((mix<std::uint32_t>(low + row) + model_head) ^ high);
        const Index first_place = block_.first_query_place + tile.queries.first;
        for (Index i = 0; i < kQueryTile; i++) query_seeds_[i] = mix<std::uint32_t>(seed + first_place + i);
    }

    // 0 or 1 / (1 - dropout), for one key and the tile's queries from `query` on.
    ALWAYS_INLINE Vec factors(Index key, Index query) const {
        const std::uint32_t place = block_.first_key_place + key;
        const Bits draws = mix(load<Bits>(query_seeds_ + query) ^ (place * 0x9e3779b1u));
        return zero_where(draws < threshold_, splat(gain_));
    }

  private:
    const Attention& block_;
    std::uint32_t threshold_, query_seeds_[kQueryTile];
    float gain_;
};

// The entries of a bias, or of its gradient, that one pair of tiles touches; reversed, so that they run along queries.
class Diagonals {
  public:
    Diagonals(const Attention& block, const QueryTile& tile, Range keys)
        : last_key_(keys.stop - 1),
          last_entry_(last_key_ - tile.queries.first + block.queries - 1),
          count_(keys.size() + tile.queries.size() - 1) {}

    float* of_key(Index key) { return values_ + (last_key_ - key); }
    void read(const float* bias) {
        for (Index i = 0; i < count_; i++) values_[i] = bias[last_entry_ - i] * kLog2E;
    }
    void add_to(float* gradient) const {
        for (Index i = 0; i < count_; i++) gradient[last_entry_ - i] += values_[i];
    }

  private:
    Index last_key_, last_entry_, count_;
    float values_[kQueryTile + kKeyTile] = {};
};

template <bool kPairs>
class Scores {
  public:
    explicit Scores(const Attention& block) : block_(block), q_(block.dim) {}

    void start(const QueryTile& tile, Index head, const QueryRows& q) {
        tile_ = &tile, head_ = head;
        q_.read(q, tile);
        if constexpr (kPairs) {
            q_.pair_up();
        } else {
            q_.scale(tile, block_.scale * kLog2E);
        }
    }

    // to[key - keys.first][query of the panel]; -inf where the query does not see the key.
    void compute(Index panel, Seen seen, const SlabOperand<kPairs>& k, Index slot, Matrix to) const {
        const Range keys = seen.keys;
        k.dot(slot, keys, q_, panel, to);
        if constexpr (kPairs) scale(keys, to);  // a scaled q would have to be rounded again
        if (block_.bias) add_bias(panel, keys, to);
        if (!seen.by_all) hide(tile_->panel(panel), keys, to);
    }

  private:
    void scale(Range keys, Matrix to) const {
        const float factor = block_.scale * kLog2E;
        for (Index key = 0; key < keys.size(); key++) {
            UNROLL for (Index i = 0; i < kPanel; i += kLanes) store(to[key] + i, load(to[key] + i) * factor);
        }
    }

    void add_bias(Index panel, Range keys, Matrix to) const {
        Diagonals bias(block_, *tile_, keys);
        bias.read(block_.bias + head_ * block_.distances());
        for (Index key = keys.first; key < keys.stop; key++) {
            float* row = to[key - keys.first];
            const float* entries = bias.of_key(key) + panel * kPanel;
            UNROLL for (Index i = 0; i < kPanel; i += kLanes) store(row + i, load(row + i) + load(entries + i));
        }
    }

    void hide(Range queries, Range keys, Matrix to) const {
        const Mask& mask = tile_->mask;
        Ints first_lanes;
        for (Index lane = 0; lane < kLanes; lane++) first_lanes[lane] = queries.first + lane;
        for (Index key = keys.first; key < keys.stop; key++) {
            if (mask.readers(key, 0).holds(queries)) continue;
            Ints shown[kTileVectors] = {};
            for (Index run = 0; run < mask.runs; run++) {
                const std::int32_t first = mask.readers(key, run).first, stop = mask.readers(key, run).stop;
                UNROLL for (int i = 0; i < kTileVectors; i++) {
                    const Ints lanes = first_lanes + i * LANES;
                    shown[i] |= (lanes >= first) & (lanes < stop);
                }
            }
            UNROLL for (int i = 0; i < kTileVectors; i++) {
                float* at = to[key - keys.first] + i * kLanes;
                store(at, shown[i] ? load(at) : splat(-kInfinity));
            }
        }
    }

    const Attention& block_;
    const QueryTile* tile_ = nullptr;
    Index head_ = 0;
    Panels q_;
};
