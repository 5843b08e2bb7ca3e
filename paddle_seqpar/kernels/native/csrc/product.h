// Matrix products. A block of the right side is packed and stays in the second cache, and groups of the left side's
// rows pass by it. Types are converted while packing, and what is packed next is fetched while the tiles compute.
#pragma once

#include <unistd.h>

#include "few_rows.h"
#include "threads.h"

// Mirrored by ProductArguments in products.py. c[rows, columns] = or += a[rows, depth] b[depth, columns].
struct Product {
    Input a, b;
    float* c;
    Index rows, columns, depth, transpose_a, transpose_b, adds;
};

constexpr Index kGroupRows = 48;  // whole tiles and whole vectors
constexpr Index kMostSteps = 192;  // the same on every machine, as it sets the order of the sums
constexpr Index kGroupPitch = pitch_for(kMostSteps);
constexpr Index kStepsPerLine = 4;  // that is fetched

// A little under half of the second cache.
inline Index block_floats() {
#ifdef _SC_LEVEL2_CACHE_SIZE
    static const Index cache_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#else
    constexpr Index cache_bytes = 0;
#endif
    return std::clamp<Index>(cache_bytes, 512 << 10, 2 << 20) * 7 / 16 / sizeof(float);
}

// The size of the fewest equal parts of at most about `most`, as a multiple of `unit`.
inline Index even_part(Index length, Index most, Index unit) {
    return round_up(ceil_div(length, ceil_div(length, std::max(most / unit, Index{1}) * unit)), unit);
}

// One thread's products.
class Multiplier {
  public:
    Multiplier() : block_(block_floats()), group_(kGroupRows * kGroupPitch) {}

    // c[row][column] = or += the sum over steps of a[row][step] * b[column][step].
    // Where the processor can and b is bfloat16, a is rounded to that too.
    void run(const Side& a, const Side& b, Rows c, bool adds) {
        if (!a.count || !b.count || !a.depth) return;
        if (a.count <= kFewRows) return run_few<kFewRows>(a, b, c, adds, block_);
        if (kHasPairs && b.rows.elements.type == Type::kBfloat16 && a.rows.elements.type != Type::kFloat16) {
            return run_packed<kHasPairs>(a, b, c, adds);
        }
        run_packed<false>(a, b, c, adds);
    }

  private:
    template <bool kPairs>
    void run_packed(const Side& a, const Side& b, Rows c, bool adds) {
        const Index steps = even_part(a.depth, kMostSteps << kPairs, kLanes << kPairs);
        const Index columns = even_part(b.count, block_floats() / (steps >> kPairs), kPanel);
        for (Index column = 0; column < b.count; column += columns) {
            for (Index step = 0; step < a.depth; step += steps) {
                const bool is_last = step + steps >= a.depth;
                const Index next_step = is_last ? 0 : step + steps, next_column = column + is_last * columns;
                const Side next_b = next_column < b.count ? b.part(next_column, columns, next_step, steps) : Side{};
                run_block<kPairs>(a.part(0, a.count, step, steps), b.part(column, columns, step, steps),
                                  c.from(0, column), adds || step, a.part(0, kGroupRows, next_step, steps), next_b);
            }
        }
    }

    template <bool kPairs>
    void run_block(const Side& a, const Side& b, Rows c, bool adds, const Side& next_a, const Side& next_b) {
        constexpr Index kRowsToFetch = 6 * kGroupRows;  // the next block is fetched during these last ones
        const Index steps = round_up(ceil_div(a.depth, 1 + kPairs), kLanes);
        const auto in_block = [=, block = &block_[0]](Index step, Index column) {
            return Matrix{block + (column / kPanel * steps + step) * kPanel + column % kPanel, kPanel};
        };
        const auto in_group = [group = &group_[0]](Index row, Index step) {
            return Matrix{group, kGroupPitch}.from(row, step);
        };
        pack<kPairs, true>(b, in_block);
        coming_b_ = {};
        for (Index first = 0; first < a.count; first += kGroupRows) {
            const Side group = a.part(first, kGroupRows, 0, a.depth);
            pack<kPairs, false>(group, in_group);
            const Index next = first + kGroupRows;
            coming_a_ = Lines(next < a.count ? a.part(next, kGroupRows, 0, a.depth) : next_a);
            if (first == std::max(a.count - kRowsToFetch, Index{0}) / kGroupRows * kGroupRows) {
                coming_b_ = Lines(next_b);
            }
            for (Index row = 0; row < group.count; row += kTileRows) {
                for (Index column = 0; column < b.count; column += kPanel) {
                    tile<kPairs>(in_group(row, 0)[0], in_block(0, column)[0], c.from(first + row, column),
                                 std::min<Index>(kTileRows, group.count - row), std::min(kPanel, b.count - column),
                                 steps, adds);
                }
            }
        }
    }

    template <bool kPairs, int kVectors = kTileVectors>
    __attribute__((noinline)) void tile(float* a, float* b, const Rows& c, Index rows, Index columns, Index steps,
                                        bool adds) {
        if constexpr (kVectors > 1) {
            if (columns <= (kVectors - 1) * kLanes) {
                return tile<kPairs, kVectors - 1>(a, b, c, rows, columns, steps, adds);
            }
        }
        Vec sums[kTileRows][kVectors] = {};
        Lines coming_c(c, rows, columns);
        for (const float* stop = a + steps; a < stop; a += kStepsPerLine, b += kStepsPerLine * kPanel) {
            UNROLL for (int step = 0; step < kStepsPerLine; step++) {
                add_step<kPairs, Left::kPlain>(sums, {a, kGroupPitch}, {b, kPanel}, step);
            }
            coming_c.step() || coming_a_.step() || coming_b_.step();
        }
        if (rows == kTileRows && columns == kVectors * kLanes) {
            UNROLL for (int row = 0; row < kTileRows; row++) {
                float* to = c.floats(row);
                UNROLL for (int v = 0; v < kVectors; v++, to += kLanes) {
                    store(to, adds ? load(to) + sums[row][v] : sums[row][v]);
                }
            }
            return;
        }
        float edge[kTileRows][kVectors * kLanes];
        UNROLL for (int row = 0; row < kTileRows; row++) {
            UNROLL for (int v = 0; v < kVectors; v++) store(edge[row] + v * kLanes, sums[row][v]);
        }
        for (Index row = 0; row < rows; row++) {
            float* to = c.floats(row);
            for (Index column = 0; column < columns; column++) to[column] = edge[row][column] + (adds ? to[column] : 0);
        }
    }

    Scratch block_, group_;
    Lines coming_a_, coming_b_;
};

inline void product(const Product& p, Index allowed_threads) {
    const Side a{{p.a, p.transpose_a ? p.rows : p.depth}, bool(p.transpose_a), p.rows, p.depth};
    const Side b{{p.b, p.transpose_b ? p.depth : p.columns}, !p.transpose_b, p.columns, p.depth};
    const Rows c{floats(p.c), p.columns};
    const Index threads = threads_for(1.0 * std::max<Index>(p.rows, kFewRows) * p.columns * p.depth, allowed_threads);
    const bool by_rows = p.rows > p.columns;  // each thread packs all of the other side
    const Index length = by_rows ? p.rows : p.columns;
    const Index share = round_up(ceil_div(length, threads), by_rows ? kTileRows : kPanel);
    std::vector<Multiplier> multipliers(threads);
    parallel_for(ceil_div(length, share), threads, [&](Index part, Index thread) {
        const Index row = by_rows * part * share, column = !by_rows * part * share;
        multipliers[thread].run(a.part(row, by_rows ? share : p.rows, 0, p.depth),
                                b.part(column, by_rows ? p.columns : share, 0, p.depth), c.from(row, column), p.adds);
    });
}
