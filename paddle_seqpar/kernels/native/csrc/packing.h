// The sides of a matrix product as the caller has them, and copying them into the order in which the tiles read.
#pragma once

#include "arrays.h"
#include "transpose.h"

// Row r starts `pitch` elements after the one before or, with an `order`, is the row that this names.
struct Rows {
    Input elements;
    Index pitch;
    const Index* order = nullptr;

    ALWAYS_INLINE Index start(Index row) const { return (order ? order[row] : row) * pitch; }
    ALWAYS_INLINE float* floats(Index row) const { return (float*)elements.data + start(row); }
    Rows from(Index row, Index column = 0) const {
        return {
            {elements.address(column + (order ? 0 : row * pitch)), elements.type}, pitch, order ? order + row : order};
    }
};

// `count` vectors of `depth` steps each: `rows[n][step]`, or `rows[step][n]` if it is `by_step`.
struct Side {
    Rows rows;
    bool by_step;
    Index count, depth;

    Index height() const { return by_step ? depth : count; }
    Index width() const { return by_step ? count : depth; }
    Side part(Index n, Index most, Index step, Index most_steps) const {
        return {by_step ? rows.from(step, n) : rows.from(n, step), by_step, std::min(most, count - n),
                std::min(most_steps, depth - step)};
    }

    // A vector of a row from `column` on. With kPairs, both are counted in pairs along the depth.
    template <bool kPairs, bool kInside>
    ALWAYS_INLINE Vec vector(Index row, Index column) const {
        if constexpr (kPairs) {
            if (by_step) {
                return lane_by_lane(vector<false, kInside>(2 * row, column),
                                    vector<false, kInside>(2 * row + 1, column));
            }
            if (kInside && rows.elements.type == Type::kBfloat16) {
                return load(rows.elements.address(rows.start(row) + 2 * column));
            }
            return end_to_end(vector<false, kInside>(row, 2 * column),
                              vector<false, kInside>(row, 2 * column + kLanes));
        }
        if (kInside) return rows.elements.vector(rows.start(row) + column);
        return row < height() ? rows.elements.vector(rows.start(row) + column, width() - column) : Vec{};
    }
};

// Calls work(side) from code of its own for each type, so that its loops need not ask.
template <class Work>
ALWAYS_INLINE void with_type_known(const Side& side, Work work) {
    const auto as = [&](Type type) __attribute__((always_inline)) {
        work(Side{
            {{side.rows.elements.data, type}, side.rows.pitch, side.rows.order}, side.by_step, side.count, side.depth});
    };
    const Type type = side.rows.elements.type;
    type == Type::kFloat32 ? as(Type::kFloat32) : type == Type::kBfloat16 ? as(Type::kBfloat16) : as(Type::kFloat16);
}

// Copies a side in squares, transposed if asked, to place(row, column) of the result. Zeros fill up the squares.
template <bool kPairs, bool kTransposes, class Place>
ALWAYS_INLINE void pack_squares(const Side side, Place place) {
    const Index tall = kLanes << (kPairs && side.by_step), wide = kLanes << (kPairs && !side.by_step);
    for (Index row = 0, top = 0; top < side.height(); row += kLanes, top += tall) {
        for (Index column = 0, left = 0; left < side.width(); column += kLanes, left += wide) {
            Vec square[kLanes];
            if (top + tall <= side.height() && left + wide <= side.width()) {
                UNROLL for (int i = 0; i < kLanes; i++) square[i] = side.vector<kPairs, true>(row + i, column);
            } else {
                Vec edge[kLanes];
#pragma GCC unroll 1
                for (int i = 0; i < kLanes; i++) edge[i] = side.vector<kPairs, false>(row + i, column);
                UNROLL for (int i = 0; i < kLanes; i++) square[i] = edge[i];
            }
            if constexpr (kTransposes) transpose(square);
            const Matrix to = kTransposes ? place(column, row) : place(row, column);
            UNROLL for (int i = 0; i < kLanes; i++) store(to[i], square[i]);
        }
    }
}

template <bool kPairs, bool kByStep, class Place>
__attribute__((noinline)) void pack(const Side& side, Place place) {
    with_type_known(side, [&](const Side known) __attribute__((always_inline)) {
        if (kPairs && known.rows.elements.type == Type::kFloat16) return;  // never asked for
        if (known.by_step == kByStep) {
            return pack_squares<kPairs, false>({known.rows, kByStep, known.count, known.depth}, place);
        }
        pack_squares<kPairs, true>({known.rows, !kByStep, known.count, known.depth}, place);
    });
}

// Brings rows into the cache, one line at each step. Asked for at once, they would be waited for.
class Lines {
  public:
    Lines() = default;
    Lines(Rows rows, Index height, Index width)
        : rows_(rows), height_(width > 0 ? height : 0), bytes_(width * rows.elements.element_size()) {}
    explicit Lines(const Side& side) : Lines(side.rows, side.height(), side.width()) {}

    // Gives whether there was a line left.
    ALWAYS_INLINE bool step() {
        if (at_ >= stop_) {
            if (row_ >= height_) return false;
            at_ = reinterpret_cast<std::uintptr_t>(rows_.elements.address(rows_.start(row_++)));
            stop_ = at_ + bytes_, at_ -= at_ % kLineBytes;
        }
        __builtin_prefetch(reinterpret_cast<const void*>(at_), 0, kSecondCache);
        at_ += kLineBytes;
        return true;
    }

  private:
    Rows rows_{};
    Index row_ = 0, height_ = 0, bytes_ = 0;
    std::uintptr_t at_ = 0, stop_ = 0;
};
