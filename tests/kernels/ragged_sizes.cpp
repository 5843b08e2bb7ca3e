// Runs every native operation on buffers of exactly the right, awkward sizes, for the sanitizers to watch.
#include <cstdio>
#include <random>

#include "library.cpp"

static std::mt19937 generator;
using Floats = std::vector<float>;

static Index draw(Index low, Index high) { return low + generator() % (high - low + 1); }

static Floats noise(Index count) {
    Floats values(count);
    for (float& value : values) value = draw(-1000, 1000) / 1000.f;
    return values;
}

struct AnyType {
    Type type;
    Floats wide;
    std::vector<std::uint16_t> narrow;

    AnyType(Index count, bool pairs) : type(pairs ? Type::kBfloat16 : static_cast<Type>(draw(0, 2))) {
        if (type == Type::kFloat32) wide = noise(count);
        if (type != Type::kFloat32) narrow.assign(count, 0x3c00);
    }
    Input input() const { return {wide.empty() ? static_cast<const void*>(narrow.data()) : wide.data(), type}; }
};

static int attention(Index queries, Index keys, Index dim) {
    Attention a{};
    a.batch = draw(1, 2), a.queries = queries, a.keys = keys, a.dim = dim;
    a.heads = draw(1, 3), a.first_head = draw(0, 3), a.group_size = draw(1, 3), a.mask_rows = draw(1, a.batch);
    a.mask_heads = draw(0, 1) ? a.heads : 1, a.runs = draw(1, kMostRuns), a.value_dim = draw(0, 1) ? dim : draw(1, 70);
    const bool pairs = kHasPairs && draw(0, 1);
    if (pairs) a.dim = dim = round_up(dim, kLanes), a.value_dim = round_up(a.value_dim, kLanes);
    a.kv_heads = (a.first_head + a.heads - 1) / a.group_size - a.first_head / a.group_size + 1;
    a.first_query_place = a.first_key_place = 5'000'000'000, a.dropout_key = ~0ull;
    a.dropout = draw(0, 1) * 0.3, a.scale = 0.1;
    std::vector<std::int32_t> first(a.mask_rows * a.mask_heads * a.runs * keys), stop(first.size(), queries);
    if (draw(0, 2)) {
        for (std::size_t i = 0; i < first.size(); i++) first[i] = draw(0, queries), stop[i] = draw(0, queries);
    }
    const Index q_rows = a.batch * queries * a.heads, k_rows = a.batch * keys * a.kv_heads;
    const AnyType q(q_rows * dim, pairs), k(k_rows * dim, pairs);
    const AnyType v(k_rows * a.value_dim, pairs), dout(q_rows * a.value_dim, pairs);
    Floats out(q_rows * a.value_dim), lse(q_rows, -kInfinity);
    Floats dq(q_rows * dim), dk(k_rows * dim), dv(k_rows * a.value_dim);
    Floats bias = noise(a.heads * a.distances()), dbias(bias.size());
    a.q = q.input(), a.k = k.input(), a.v = v.input(), a.dout = dout.input(),
    a.final_out = {out.data(), Type::kFloat32};
    a.out = out.data(), a.lse = lse.data(), a.dq = dq.data(), a.dk = dk.data(), a.dv = dv.data();
    a.first = first.data(), a.stop = stop.data();
    if (draw(0, 1)) a.bias = bias.data(), a.dbias = dbias.data();
    return seqpar_attention_forward(&a, draw(1, 4)) + seqpar_attention_backward(&a, draw(1, 4));
}

static int one_token(Index keys, Index dim, Index value_dim) {
    const Index rows = draw(1, 3), kv_heads = draw(1, 3), heads = kv_heads * draw(1, 5);
    const AnyType q(rows * heads * dim, false), k(keys * kv_heads * dim, false), v(keys * kv_heads * value_dim, false);
    const AnyType own_k(rows * kv_heads * dim, false), own_v(rows * kv_heads * value_dim, false);
    const CachedKeys parts[] = {{k.input(), v.input(), 1, keys}, {own_k.input(), own_v.input(), rows, 1}};
    Floats out(rows * heads * value_dim), lse(rows * heads);
    const Index hidden = draw(0, keys);
    const OneToken call{q.input(), parts, out.data(), lse.data(), 2, hidden, rows, heads, kv_heads, dim, value_dim, 1};
    return seqpar_attend_one_token(&call, draw(1, 4));
}

static int token_wise(Index rows, Index columns) {
    const Index size = rows * columns, pairs = draw(0, columns / 2), threads = draw(1, 3);
    Floats x = noise(size), y = noise(size), out(size), other(size), lse(rows), weights(rows, 1);
    Floats weight = noise(columns), dweight(columns), dbias(columns), angles = noise(rows * pairs);
    std::vector<std::int64_t> labels(rows);
    for (std::int64_t& label : labels) label = draw(-1, columns);
    const float* up = draw(0, 1) ? y.data() : nullptr;
    const Curve curve = static_cast<Curve>(draw(0, 3));
    const Activation forward{x.data(), up, nullptr, out.data(), nullptr, nullptr, size, curve};
    const Activation backward{x.data(), up, y.data(), nullptr, out.data(), other.data(), size, curve};
    const Norm norm{x.data(),       weight.data(), weight.data(), y.data(), out.data(), other.data(),
                    dweight.data(), dbias.data(),  rows,          columns,  draw(0, 1), 1e-5};
    const Rotation turn{x.data(), angles.data(), angles.data(), out.data(), rows, 1, columns, rows, pairs, draw(0, 1)};
    const Softmax softmax{x.data(), lse.data(), labels.data(), weights.data(), rows, columns, draw(0, columns)};
    int failures = seqpar_activate(&forward, threads) + seqpar_activate(&backward, threads);
    failures += seqpar_norm_forward(&norm, threads) + seqpar_norm_backward(&norm, threads);
    failures += seqpar_rotate(&turn, threads) + seqpar_row_logsumexp(&softmax, threads);
    return failures + seqpar_softmax_grad(&softmax, threads);
}

static int recurrent(Index tokens, Index key_dim, Index value_dim) {
    DeltaRule r{};
    r.batch = draw(1, 2), r.tokens = tokens, r.key_dim = key_dim, r.value_dim = value_dim, r.l2_norm = 1, r.scale = 0.1;
    r.heads = draw(1, 3), r.first_head = draw(0, 3), r.group_size = draw(1, 3);
    r.key_heads = (r.first_head + r.heads - 1) / r.group_size - r.first_head / r.group_size + 1;
    const Index rows = r.batch * tokens, keys = rows * r.key_heads * key_dim, values = rows * r.heads * value_dim;
    std::vector<std::int32_t> depth(rows);
    for (std::int32_t& each : depth) each = draw(-1, 20);
    const AnyType q(keys, false), k(keys, false), v(values, false), dout(values, false);
    Floats g(rows * r.heads, -0.1f), beta(g.size(), 0.5f), dg(g.size()), dbeta(g.size());
    Floats state = noise(r.batch * r.heads * key_dim * value_dim), dstate = state, dq(keys), dk(keys), out(values);
    r.q = q.input(), r.k = k.input(), r.v = v.input(), r.dout = dout.input(), r.g = g.data(), r.beta = beta.data();
    r.depth = depth.data(), r.state = state.data(), r.dstate = dstate.data(), r.out = r.dv = out.data();
    r.dq = dq.data(), r.dk = dk.data(), r.dg = dg.data(), r.dbeta = dbeta.data();
    const int failures = seqpar_delta_rule_forward(&r, draw(1, 4)) + seqpar_delta_rule_backward(&r, draw(1, 4));

    const Index taps = draw(1, 5), channels = r.heads * value_dim;
    Floats x = noise(r.batch * (tokens + taps - 1) * channels), dx = x, weight = noise(taps * channels), dw = weight;
    Convolution c{x.data(), weight.data(), nullptr, depth.data(), out.data(), dx.data(), dw.data()};
    c.batch = r.batch, c.tokens = tokens, c.channels = channels, c.taps = taps;
    const int of_forward = seqpar_convolve(&c, draw(1, 4));
    c.dout = out.data();
    return failures + of_forward + seqpar_convolve(&c, draw(1, 4));
}

static int products(Index rows, Index columns, Index depth) {
    const AnyType a(rows * depth, false), b(depth * columns, false);
    Floats c(rows * columns), wide(rows * depth);
    const Product p{a.input(), b.input(), c.data(), rows, columns, depth, draw(0, 1), draw(0, 1), draw(0, 1)};
    std::vector<std::uint16_t> narrow(wide.size());
    const Cast up{a.input(), floats(wide.data()), rows * depth};
    const Cast down{up.to, {narrow.data(), Type::kBfloat16}, up.count};
    return seqpar_product(&p, draw(1, 4)) + seqpar_cast(&up, draw(1, 4)) + seqpar_cast(&down, draw(1, 4));
}

int main() {
    int failures = attention(19, 2300, 5) + attention(391, 403, 33) + attention(129, 97, 256);
    failures += recurrent(500, 33, 530) + products(301, 1300, 403) + products(3, 4100, 4200);
    for (int trial = 0; trial < 120; trial++) {
        const Index longest = trial % 4 ? 40 : 270;
        failures += attention(draw(1, longest), draw(1, longest), draw(1, trial % 7 ? 35 : 256));
        failures += recurrent(draw(1, longest), draw(1, 35), draw(1, 35));
        failures += products(draw(1, trial % 2 ? 5 : longest), draw(1, longest), draw(1, longest));
        failures += one_token(trial % 30 ? draw(1, longest) : 40000, draw(1, 70), draw(1, 70));
        failures += token_wise(draw(1, longest), draw(1, trial % 3 ? 35 : 2100));
    }
    std::printf("%d failures\n", failures);
    return failures;
}
