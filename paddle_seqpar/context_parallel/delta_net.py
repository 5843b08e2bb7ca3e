"""Gated DeltaNet for users' own models: the rule on inputs that are already projected, and the whole layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from .. import distributed
from ..distributed import Group
from ..errors import UsageError
from ..families.parts import DeltaNet
from ..kernels import accumulator_dtype, cast, gated, precise, rms_norm, widen, without_amp
from ..offload import Offload, Store
from ..schedule.heads import Heads
from ..schedule.recurrence import Lineage
from ..sequence_parallel.hooks import mark_as_sequence_parallel_parameter
from ..sequence_parallel.linear import ColumnLinear, RowSequenceParallelLinear
from ..sequence_parallel.linear_ops import gather_tokens
from ..sequence_parallel.shards import create_weight_shard, describe_shards
from ..stages.stage import join, split
from .arguments import check_options, documents_from, own_tokens
from .attend import agreed_call
from .delta_share import DeltaOptions
from .fpdt import AttentionInput
from .layout import SequenceLayout, check_axis, check_order, positive_int
from .recurrent import Recurrence


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    layout: SequenceLayout,
    document_ids: Any = None,
    scale: float | None = None,
    l2_norm: bool = True,
    offload: Offload = None,
) -> Tensor:
    """The gated delta rule over the whole sequence, from and to this rank's tokens, a chunk at a time.

    Each value head has a float32 state S `[dk, dv]`, which is zero at a document's start. For each token in turn,
    `S = exp(g) S`, then `S = S + beta k (v - Sᵀ k)ᵀ`, and the output is `scale Sᵀ q`.

    Args:
        q, k: `[batch, layout.local_length, key heads, dk]`.
        v: `[batch, layout.local_length, value heads, dv]`, and so is the result. Value heads in a row share a key head.
        g, beta: `[batch, layout.local_length, value heads]`. g is the logarithm of the decay, so it is 0 or less.
        document_ids: integers `[batch, seq_len]`, whole on every rank. -1 is padding, whose output is zero.
        scale: `dk ** -0.5` by default.
        l2_norm: first divide each head of q and k by its length.
        offload: where idle chunks wait: None, "host", "disk" or a `Store`.
    """

    def describe(store: Store) -> tuple[AttentionInput, DeltaOptions]:
        _check_inputs(layout, {"q": q, "k": k, "v": v, "g": g, "beta": beta})
        check_options(None, 0.0, scale)
        if layout.mp_group.nranks > 1:
            raise UsageError("q, k and v hold all of a sep rank's tokens, so make their layout without mp_group")
        gates = (cast(x, accumulator_dtype(v)) for x in (g, beta))
        inputs = [split(x, layout.pieces, 1, store) for x in (q.flatten(2), k.flatten(2), v.flatten(2), *gates)]
        heads = Heads.of(v.shape[2], k.shape[2])
        return AttentionInput(layout, inputs), DeltaOptions(heads, k.shape[3], v.shape[3], scale, bool(l2_norm))

    return _run_as_agreed("gated_delta_rule", layout, describe, document_ids, [], offload).reshape(v.shape)


class DeltaProjections(nn.Layer):
    """The token-wise work on either side of the rule, for a layer that has the children of `part`."""

    part: DeltaNet
    mp_group: Group

    def project(self, x: Tensor, dtype: paddle.dtype | None) -> list[Tensor]:
        """x `[batch, tokens / mp, hidden]` -> q, k and v in `dtype`, g and beta; each `[batch, tokens, columns]`."""
        x = gather_tokens(x, self.mp_group, axis=1)
        q, k, v, a, b = (getattr(self, f"in_proj_{name}")(x) for name in "qkvab")
        with without_amp():
            g = -precise(self.A_log).exp() * nn.functional.softplus(precise(a) + precise(self.dt_bias))
            return [*(cast(y, dtype or v.dtype) for y in (q, k, v)), g, nn.functional.sigmoid(precise(b))]

    def output(self, mixed: Tensor, x: Tensor) -> Tensor:
        """The rule's output, shaped like v, and the layer's input -> the layer's output."""
        z = self.in_proj_z(gather_tokens(x, self.mp_group, axis=1))
        normed = self.norm(widen(mixed).reshape([*mixed.shape[:2], -1, self.part.value_dim]))
        return self.out_proj(gated(z, normed.flatten(2), "silu"))

    def options(self, kernel: str | None = None) -> DeltaOptions:
        part, mp = self.part, self.mp_group.nranks
        heads, weights = Heads.of(part.value_heads // mp, part.key_heads // mp), (self.q_conv, self.k_conv, self.v_conv)
        return DeltaOptions(heads, part.key_dim, part.value_dim, convolutions=weights, kernel=kernel)


class GatedDeltaNet(DeltaProjections):
    """Qwen3.5's linear attention: projections, a causal convolution, the gated delta rule and a gated norm.

    It works a chunk at a time, and backward projects again from the input. Its linears are `in_proj_q`, the same for
    k, v, z, a and b, and `out_proj`. `q_conv`, `k_conv` and `v_conv` are `[conv_size, 1, channels]`, `A_log` and
    `dt_bias` are `[value heads]`, and `norm.weight` is `[value_dim]`. mp splits the heads.

    Args:
        key_dim, value_dim: the size of one head.
        eps: of the norm.
        offload: where idle chunks wait: None, "host", "disk" or a `Store`.
    """

    def __init__(
        self,
        hidden_size: int,
        num_key_heads: int,
        num_value_heads: int,
        key_dim: int,
        value_dim: int,
        conv_size: int = 4,
        *,
        eps: float = 1e-6,
        offload: Offload = None,
        weight_attr: Any = None,
        mp_group: Group | None = None,
    ) -> None:
        super().__init__()
        self.part = part = DeltaNet(
            hidden=positive_int(hidden_size, "hidden_size"),
            key_heads=positive_int(num_key_heads, "num_key_heads"),
            value_heads=positive_int(num_value_heads, "num_value_heads"),
            key_dim=positive_int(key_dim, "key_dim"),
            value_dim=positive_int(value_dim, "value_dim"),
            conv_size=positive_int(conv_size, "conv_size"),
            eps=eps,
        )
        self.mp_group, self.offload = (mp := distributed.mp_group(mp_group)), offload
        part.check(mp.nranks)
        for name, width in part.widths.items():
            self.add_sublayer(f"in_proj_{name}", ColumnLinear(hidden_size, width, weight_attr, False, mp))
        start = nn.initializer.Uniform(-(conv_size**-0.5), conv_size**-0.5)
        for name in "qkv":
            shape = [conv_size, 1, part.widths[name] // mp.nranks]
            self.add_parameter(f"{name}_conv", create_weight_shard(self, shape, start, mp, axis=2))
        own = num_value_heads // mp.nranks
        rates = part.first_log_rates(paddle.randint(0, 2**31 - 1, [1]).item(), (mp.nranks, own))[mp.rank]
        self.A_log = create_weight_shard(self, [own], nn.initializer.Assign(rates.tolist()), mp, axis=0)
        self.dt_bias = create_weight_shard(self, [own], nn.initializer.Constant(1.0), mp, axis=0)
        self.norm = _HeadNorm(value_dim, eps, mp)
        self.out_proj = RowSequenceParallelLinear(
            part.widths["v"], hidden_size, weight_attr, False, True, mp_group=mp, sequence_axis=1
        )

    def forward(self, x: Tensor, layout: SequenceLayout, *, document_ids: Any = None) -> Tensor:
        """x `[batch, layout.local_length, hidden]`, or flat `[batch * local_length, hidden]` -> the same shape.

        `document_ids` are integers `[batch, seq_len]`, whole on every rank. -1 is padding, whose output is zero.
        """

        def describe(store: Store) -> tuple[AttentionInput, DeltaOptions]:
            hidden = split(own_tokens(x, layout, self.part.hidden, self.mp_group), layout.pieces, 1, store)
            return AttentionInput(layout, [hidden], self._before, self._after, [hidden]), self.options()

        return _run_as_agreed("GatedDeltaNet", layout, describe, document_ids, [self], self.offload).reshape(x.shape)

    def sharded_state_dict(self, structured_name_prefix: str = "") -> dict[str, Any]:
        return describe_shards(self, {}, self.mp_group, structured_name_prefix)

    def _before(self, chunk: int, x: Tensor) -> list[Tensor]:
        wide = widen(x)
        return self.project(wide, None if wide is x else x.dtype)

    def _after(self, chunk: int, mixed: Tensor, x: Tensor) -> list[Tensor]:
        return [cast(self.output(mixed, widen(x)), mixed.dtype)]


class _HeadNorm(nn.Layer):
    def __init__(self, size: int, eps: float, mp: Group) -> None:
        super().__init__()
        self.eps = eps
        self.weight = self.create_parameter([size], nn.initializer.Constant(1.0), paddle.get_default_dtype())
        if mp.nranks > 1:
            mark_as_sequence_parallel_parameter(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


def _run_as_agreed(
    caller: str,
    layout: SequenceLayout,
    describe: Callable[[Store], tuple[AttentionInput, DeltaOptions]],
    document_ids: Any,
    layers: Sequence[nn.Layer],
    offload: Offload,
) -> Tensor:
    """Run the loop, once every rank has checked its arguments in `describe` and all have the same."""
    with agreed_call(caller, layout, offload) as (store, facts, sep_facts):
        sequence, options = describe(store)
        options.check(layout.group.nranks)
        (rows, *_), dtype = sequence.inputs[0].shapes[0]
        documents = documents_from(document_ids, rows, layout)
        facts.update(layout=layout, batch=rows, document_ids=documents and documents.digest)
        facts.update(scale=options.scale, l2_norm=options.l2_norm)
        sep_facts.update(heads=options.heads, key_dim=options.key_dim, value_dim=options.value_dim, dtype=dtype)
        check_order(layout)
    lineage = Lineage(rows, layout.seq_len, documents)
    return join(Recurrence(sequence, options, lineage, layers, store, bool(layers), on_device=True).run()[0], 1)


def _check_inputs(layout: SequenceLayout, inputs: dict[str, Any]) -> None:
    for name, x in inputs.items():
        check_axis(layout, x, 1, layout.local_length, name)
        axes = "[batch, tokens, value heads]" if name in ("g", "beta") else "[batch, tokens, heads, head_dim]"
        if x.ndim != axes.count(",") + 1 or 0 in x.shape or not x.is_floating_point():
            raise UsageError(f"{name} must be floats {axes}, got {x.dtype} {list(x.shape)}")
    q, k, v, g, beta = inputs.values()
    if not q.dtype == k.dtype == v.dtype:
        raise UsageError(f"q, k and v have the dtypes {q.dtype}, {k.dtype} and {v.dtype}; cast them alike")
    if q.shape != k.shape or q.shape[0] != v.shape[0] or v.shape[2] % k.shape[2]:
        raise UsageError(
            f"q is {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}; "
            "q and k must have one shape, and v their batch and a multiple of their heads"
        )
    if not g.shape == beta.shape == v.shape[:3]:
        raise UsageError(f"g is {list(g.shape)} and beta {list(beta.shape)}, but both must be {list(v.shape[:3])}")
