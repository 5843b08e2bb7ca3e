// The experts' products. Rows are gathered and scattered on the way, so no token is copied for each expert.
#pragma once

#include "product.h"

// y = x stack or, with `outer`, stack += x^T y. Where x or y has tokens, its row r is that token's, and y is added to.
// What is written is float32.
struct Grouped {
    Input x, y, stack;
    const Index *x_tokens, *y_tokens, *edges;  // expert e has the rows from edges[e] to edges[e + 1]
    Index experts, inputs, outputs, transposed, outer;
};

inline void grouped_product(const Grouped& g, Index allowed_threads) {
    const Index threads = threads_for(1.0 * g.edges[g.experts] * g.inputs * g.outputs, allowed_threads);
    std::vector<Multiplier> multipliers(threads);
    const auto run = [&](Index expert, Index first, Index columns, Index thread) {
        const Index start = g.edges[expert], count = g.edges[expert + 1] - start;
        const Rows x = Rows{g.x, g.inputs, g.x_tokens}.from(start);
        const Rows y = Rows{g.y, g.outputs, g.y_tokens}.from(start, first);
        const Rows matrix = Rows{g.stack, g.transposed ? g.inputs : g.outputs}.from(0, expert * g.inputs * g.outputs);
        if (g.outer) {
            return multipliers[thread].run({x, true, g.inputs, count}, {y, true, columns, count}, matrix, true);
        }
        const Side weights = Side{matrix, !g.transposed, g.outputs, g.inputs}.part(first, columns, 0, g.inputs);
        multipliers[thread].run({x, false, count, g.inputs}, weights, y, g.y_tokens);
    };
    if (g.outer || !g.y_tokens) {
        return parallel_for(g.experts, threads, [&](Index expert, Index thread) { run(expert, 0, g.outputs, thread); });
    }
    // Experts add to the same rows, so the threads split the columns.
    const Index share = round_up(ceil_div(g.outputs, threads), kPanel);
    parallel_for(ceil_div(g.outputs, share), threads, [&](Index part, Index thread) {
        for (Index e = 0; e < g.experts; e++) run(e, part * share, share, thread);
    });
}
