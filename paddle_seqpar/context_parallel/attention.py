"""Chunked attention on queries, keys and values that are already projected."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from ..errors import UsageError
from ..kernels import autocast_dtype, cast
from ..offload import Offload, Store
from ..schedule.heads import Heads
from ..schedule.masks import Mask
from ..stages.stage import join, split
from .arguments import check_bias_and_sinks, check_layout, check_options, check_qkv, documents_from, one_document
from .attend import agreed_call, attend
from .fpdt import AttentionInput
from .layout import SequenceLayout, check_axis, check_order
from .pairs import AttentionOptions
from .row_indices import row_indices_from
from .shared import SharedTokens


def fpdt_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: SequenceLayout,
    causal: bool = True,
    window: int | None = None,
    document_ids: Any = None,
    dropout: float = 0.0,
    scale: float | None = None,
    offload: Offload = None,
    *,
    startend_row_indices: Any = None,
    kv_layout: SequenceLayout | None = None,
    kv_document_ids: Any = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    shared: Sequence[Tensor] | None = None,
    shared_mask: Any = None,
    kernel: str | None = None,
) -> Any:
    """Exact attention over the whole sequence, from and to this rank's tokens, a chunk at a time.

    `layout` must say how the tokens were cut: `order="contiguous"` if a trainer gave each rank one slice.

    Args:
        q: `[batch, layout.local_length, heads, head_dim]`, and so is the result, but with v's `head_dim`.
        k, v: the same, with any divisor of `heads`. v may have a `head_dim` of its own.
        causal: a query sees no key after its own place.
        window: a query sees only the keys fewer than `window` places away.
        document_ids: integers `[batch, seq_len]`, whole on every rank. A query sees only its own document, which must
            be one unbroken run. -1 is padding, whose output is zero.
        dropout: the share of attention weights to drop. Pass 0 in evaluation.
        scale: the factor on the scores; `head_dim ** -0.5` by default.
        offload: where idle chunks wait: None, "host", "disk" or a `Store`.
        startend_row_indices: FlashMask's integers `[batch, 1 or heads, keys, bounds]`, whole on every rank. Bounds
            a, b, c and d hide a key from the queries r that have: if causal, r >= a, or with two, a <= r < b; if
            not, r >= a or r < b, or with four, a <= r < b or c <= r < d. The other masks hide keys too.
        kv_layout, kv_document_ids: those of k and v in cross attention. Places count from 0 on both sides.
        bias: `[heads, query length + key length - 1]`. Entry `j - i + query length - 1` is added to the score of query
            i and key j. Each rank gets the gradient of its share of the work, and their sum is the whole.
        sinks: `[heads]`, logits that join the denominator of each head's softmax. Their gradient is like the bias's.
        shared: `(q, k, v)`, each `[batch, tokens, heads, head_dim]`, of tokens that every rank has whole. They see and
            are seen by all, and the result is then `(output, their whole output)`. Needs `causal=False`.
        shared_mask: `[batch, tokens]`, False on the shared tokens that are padding.
        kernel: "cuda", "native" or "portable", in place of the automatic choice.
    """

    def describe(store: Store) -> tuple[list[AttentionInput], AttentionOptions]:
        tensors = [_autocast(x) for x in (q, k, v)]
        check_qkv(tensors)
        check_options(window, dropout, scale)
        keys = layout if kv_layout is None else check_layout(kv_layout, "kv_layout")
        if keys.group.ranks != layout.group.ranks:
            raise UsageError(f"kv_layout is on ranks {keys.group.ranks}, but must be on layout's, {layout.group.ranks}")
        if layout.mp_group.nranks * keys.mp_group.nranks > 1:
            raise UsageError("q, k and v hold all of a sep rank's tokens, so make their layout without mp_group")
        check_axis(layout, q, 1, layout.local_length, "q")
        check_axis(keys, k, 1, keys.local_length, "k")
        batch, _, heads, head_dim = q.shape
        check_bias_and_sinks(bias, sinks, heads, layout, keys)
        ours = documents_from(document_ids, batch, layout)
        theirs = documents_from(kv_document_ids, batch, keys, "kv_document_ids")
        if theirs is None and kv_layout is None:
            theirs = ours
        elif (ours is None) != (theirs is None):
            ours = one_document(ours, batch, layout.seq_len, "document_ids")
            theirs = one_document(theirs, batch, keys.seq_len, "kv_document_ids")
        qkv = [split(x, side.pieces, 1, store) for x, side in zip(tensors, (layout, keys, keys))]
        sides = [(layout, qkv)] if kv_layout is None else [(layout, qkv[:1]), (keys, qkv[1:])]
        indices = row_indices_from(startend_row_indices, bool(causal), batch, heads, layout.seq_len, keys.seq_len)
        masks = {(0, len(sides) - 1): Mask(bool(causal), window, ours, theirs, row_indices=indices)}
        all_heads, first_distance = Heads.of(heads, k.shape[2]), 1 - layout.seq_len
        return [AttentionInput(*side) for side in sides], AttentionOptions(
            masks, batch, all_heads, head_dim, scale, dropout, kernel, bias, first_distance, v.shape[3], sinks
        )

    return attend_as_agreed("fpdt_attention", layout, describe, (), offload, False, shared, shared_mask)


def attend_as_agreed(
    caller: str,
    layout: SequenceLayout,
    describe: Callable[[Store], tuple[list[AttentionInput], AttentionOptions]],
    functions: Sequence[Callable[..., Any]],
    offload: Offload,
    recompute: bool,
    shared: Sequence[Tensor] | None,
    shared_mask: Any,
) -> Any:
    """Attend, once every rank has checked its arguments in `describe` and all have the same."""
    with agreed_call(caller, layout, offload) as (store, facts, sep_facts):
        sequences, options = describe(store)
        if shared is None and shared_mask is not None:
            raise UsageError("shared_mask was given without shared=(q, k, v)")
        joint = None if shared is None else SharedTokens(layout, options, shared, shared_mask, store)
        mask = next(iter(options.masks.values()))
        facts.update(
            layouts=[sequence.layout for sequence in sequences],
            batch=options.batch,
            causal=mask.causal,
            window=mask.window and int(mask.window),
            scale=options.scale and float(options.scale),
            dropout=float(options.dropout),
            has_bias=options.bias is not None,
            has_sinks=options.sinks is not None,
            document_ids=[each and each.digest for each in (mask.query_documents, mask.key_documents)],
            startend_row_indices=mask.row_indices and mask.row_indices.digest,
            shared_mask=joint and [joint.real.shape, zlib.crc32(joint.real.tobytes())],
        )
        dtype = sequences[0].inputs[0].shapes[0][1]
        sep_facts.update(heads=options.heads, head_dim=options.head_dim, v_head_dim=options.value_dim, dtype=dtype)
        for sequence in sequences:
            check_order(sequence.layout)
    if joint is not None:
        sequences, options = [*sequences, joint.sequence], joint.options
    out, *others = (join(x, 1) for x in attend(sequences, options, functions, store, recompute, on_device=True))
    return out if joint is None else (out, joint.whole(*others))


def _autocast(x: Any) -> Any:
    dtype = autocast_dtype()
    return cast(x, dtype) if dtype is not None and isinstance(x, Tensor) and x.dtype == paddle.float32 else x
