"""Cross entropy and log-probabilities without the whole logits: their arguments and reductions."""

from __future__ import annotations

import math
import zlib
from numbers import Real
from typing import Any

import paddle
from paddle import Tensor

from .. import distributed
from ..context_parallel.host import on_device
from ..context_parallel.layout import SequenceLayout, check_axis, cut_by, padding_in, positive_int
from ..distributed import Group
from ..errors import UsageError
from ..kernels import accumulator_dtype, device_kind, resized, upload, without_amp
from ..offload import Offload, open_store
from ..schedule.order import cut_into, default_loss_tokens
from ..sequence_parallel.ops import ScatterOp, mean_over_ranks, sum_over_ranks
from ..stages.stage import split
from .logits import CrossEntropy, Vocabulary

REDUCTIONS = ("mean", "sum", "none")


def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Any,
    bias: Tensor | None = None,
    *,
    loss_mask: Any = None,
    layout: SequenceLayout | None = None,
    reduction: str = "mean",
    return_per_token: bool = False,
    ignore_index: int = -100,
    transpose_weight: bool | None = None,
    vocab_size: int | None = None,
    chunk_size: int | None = None,
    group: Group | None = None,
    mp_group: Group | None = None,
    offload: Offload = None,
) -> Any:
    """The float32 cross entropy of `hidden @ weight + bias`, with only `chunk_size` tokens' logits at a time.

    Args:
        hidden: this rank's `[batch, tokens, hidden]`, or flat `[tokens, hidden]`.
        weight: `[hidden, vocabulary]`, or a tied embedding's `[vocabulary, hidden]`. If it is square, say which with
            `transpose_weight`, True for the second.
        labels: integers `[batch, tokens]`, already shifted. `ignore_index` does not count.
        loss_mask: like labels; a weight on each token's loss.
        layout: the one that cut the labels. Its padding never counts, and if it has an `mp_group`, hidden and labels
            are both this rank's own. Labels straight from `layout.shard` or `shard_batch` bring theirs along.
        reduction: "mean" or "sum" over the counted tokens of all ranks of `group` (sep by default). Every rank gets the
            same value, and the gradient of its own tokens. "none" gives each token's loss, and costs a second pass.
        return_per_token: return `(loss, each token's loss without a gradient)`.
        mp_group: the ranks that share the vocabulary: by default fleet's if `weight.is_distributed`. Without a layout
            that says otherwise, labels are the same on all of them; hidden is too, or is their `ScatterOp` shard.
        vocab_size: the real size, where the shards are padded.
        offload: where hidden's gradient waits for backward, as in `fpdt_attention`.
    """
    loss, *per_token = _run_head(
        "chunked_cross_entropy", hidden, weight, labels, bias, layout, ignore_index, transpose_weight, vocab_size,
        chunk_size, mp_group, offload, loss_mask=loss_mask, reduction=reduction, return_per_token=return_per_token,
        group=group,
    )  # fmt: skip
    return (loss, *per_token) if return_per_token else loss


def token_log_probs(
    hidden: Tensor,
    weight: Tensor,
    labels: Any,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
    *,
    layout: SequenceLayout | None = None,
    ignore_index: int = -100,
    transpose_weight: bool | None = None,
    vocab_size: int | None = None,
    chunk_size: int | None = None,
    mp_group: Group | None = None,
    offload: Offload = None,
) -> Any:
    """The log-probability of each label under `softmax((hidden @ weight + bias) / temperature)`.

    The result is float32 and shaped like the labels, `[batch, this rank's tokens]`, which are already shifted. It is 0
    at `ignore_index` and on the layout's padding. With `entropy` the result is a pair, whose second tensor is the
    entropy at each of those tokens. Both have gradients. The other arguments are those of `chunked_cross_entropy`.

    Only `chunk_size` tokens' logits exist at a time, and backward makes them again. A chunk with no label gets none.
    """
    losses, *entropies = _run_head(
        "token_log_probs", hidden, weight, labels, bias, layout, ignore_index, transpose_weight, vocab_size,
        chunk_size, mp_group, offload, temperature=temperature, entropy=entropy,
    )  # fmt: skip
    return (0 - losses, *entropies) if entropy else 0 - losses


def check_temperature(temperature: Any) -> None:
    if isinstance(temperature, bool) or not isinstance(temperature, Real) or not 0 < float(temperature) < math.inf:
        raise UsageError(f"temperature must be a number above 0, got {temperature!r}")


def _run_head(
    subject: str,
    hidden: Tensor,
    weight: Tensor,
    labels: Any,
    bias: Tensor | None,
    layout: SequenceLayout | None,
    ignore_index: int,
    transpose_weight: bool | None,
    vocab_size: int | None,
    chunk_size: int | None,
    mp_group: Group | None,
    offload: Offload,
    *,
    loss_mask: Any = None,
    reduction: str = "none",
    return_per_token: bool = False,
    group: Group | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
) -> list[Tensor]:
    """The loss, and then each token's loss or entropy if that was asked for."""
    layout, axis = cut_by(labels) if layout in (None, cut_by(labels)[0]) else (layout, 1)
    group = distributed.sep_group(layout.group if layout is not None and group is None else group)
    is_split = mp_group is not None or getattr(weight, "is_distributed", False)
    mp_group = distributed.mp_group(mp_group) if is_split else distributed.solo_group()
    sharers = (
        distributed.solo_group() if layout is None else layout.mp_group
    )  # the mp ranks, if each has its own labels
    gathers = sharers.nranks > 1 and mp_group.nranks > 1
    asked = distributed.solo_group() if reduction == "none" else group
    with (
        distributed.agreement(mp_group, subject) as facts,
        distributed.agreement(asked, subject),
    ):
        if reduction not in REDUCTIONS:
            raise UsageError(f"reduction is {reduction!r}; use {', '.join(REDUCTIONS)}")
        check_temperature(temperature)
        if getattr(weight, "has_adapter", False):
            raise UsageError(
                f"weight belongs to a layer with a LoRA adapter, which {subject} would skip. Leave that layer out of "
                "add_lora's targets; to train it whole, set its weight's stop_gradient to False afterwards."
            )
        if gathers and sharers.ranks != mp_group.ranks:
            raise UsageError(f"the vocabulary is on ranks {mp_group.ranks}, but layout.mp_group is {sharers.ranks}")
        transposed = _is_transposed(weight, hidden, transpose_weight)
        columns = weight.shape[0 if transposed else 1]
        if bias is not None and (not isinstance(bias, Tensor) or list(bias.shape) != [columns]):
            raise UsageError(f"bias must be a tensor of shape {[columns]}, got {getattr(bias, 'shape', type(bias))}")
        vocab_size = columns * mp_group.nranks if vocab_size is None else positive_int(vocab_size, "vocab_size")
        labels = on_device(labels, "labels")
        loss_mask = None if loss_mask is None else on_device(loss_mask, "loss_mask")
        checksum = _check_labels(labels, loss_mask, vocab_size, ignore_index)
        by_rank = _shards_of(labels, hidden, 1 if gathers else mp_group.nranks)
        dtype = accumulator_dtype(hidden)
        counted = labels != ignore_index
        if layout is not None:
            counted = counted & _real_tokens(labels, layout, axis)
        elif (padding := padding_in(labels.numpy(), group)).any():
            counted = counted & upload(~padding)
        by_rank = (1, mp_group.nranks, by_rank[2]) if gathers else by_rank
        tokens = default_loss_tokens(device_kind(), columns) if chunk_size is None else chunk_size
        size = max(positive_int(tokens, "chunk_size") // by_rank[1], 1)
        store = open_store(offload)
        facts.update(hidden=list(hidden.shape), labels=list(labels.shape), chunk_size=size, temperature=temperature)
        facts.update(entropy=bool(entropy))
        facts["the checksum of labels (pass layout= if it gave each rank its own)"] = None if gathers else checksum

    weights = counted.astype(dtype) * (1 if loss_mask is None else loss_mask.detach().astype(dtype))
    targets = counted.astype("int64") * labels.astype("int64")
    if gathers:
        targets, weights = (distributed.all_gather(x.reshape([-1]), mp_group) for x in (targets, weights))
    outer, shards, inner = by_rank
    by_shard = (x.reshape(by_rank).transpose([1, 0, 2]).reshape([shards, -1]) for x in (targets, weights))
    rows = split(hidden.reshape([-1, hidden.shape[-1]]), cut_into(outer * inner, size), 0, store)
    vocabulary = Vocabulary(weight, bias, transposed, vocab_size, mp_group, float(temperature))
    (targets, weights), per_token = by_shard, reduction == "none"
    stage = CrossEntropy(rows, vocabulary, targets, weights, size, store, per_token, entropy, skips_runs=per_token)
    loss, *entropies = stage.run()

    def like_labels(losses: Tensor) -> Tensor:
        by_token = losses.reshape([shards, outer, inner]).transpose([1, 0, 2]).reshape([-1])
        return (ScatterOp.apply(by_token, 0, mp_group) if gathers else by_token).reshape(labels.shape)

    groups = [group] if gathers else [group, sharers]
    with without_amp():
        if reduction == "none":
            loss = like_labels(loss)
        elif reduction == "sum":
            loss = sum_over_ranks(loss, *groups)
        else:
            loss = mean_over_ranks(loss, weights.sum(), *groups)
        return [loss, *map(like_labels, [stage.losses] if return_per_token else entropies)]


def _real_tokens(labels: Tensor, layout: SequenceLayout, axis: int) -> Tensor:
    if labels.ndim == 1 and labels.shape[0] % layout.local_length == 0:
        return layout.valid.tile([labels.shape[0] // layout.local_length])
    check_axis(layout, labels, axis, layout.local_length, "labels")
    return layout.valid.reshape(resized([1] * labels.ndim, axis, -1))


def _is_transposed(weight: Tensor, hidden: Tensor, given: bool | None) -> bool:
    for name, x in (("hidden", hidden), ("weight", weight)):
        if not isinstance(x, Tensor) or not x.is_floating_point() or x.ndim < 2 or not x.size:
            given_as = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise UsageError(f"{name} must be a float tensor with two or more axes, none empty, got {given_as}")
    fits = [t for t in (False, True) if weight.ndim == 2 and weight.shape[t] == hidden.shape[-1] and given in (None, t)]
    if len(fits) != 1:
        advice = "say with transpose_weight whether its rows are tokens" if fits else "one axis must be hidden's last"
        raise UsageError(f"weight has shape {list(weight.shape)} and hidden {list(hidden.shape)}; {advice}")
    return fits[0]


def _check_labels(labels: Tensor, loss_mask: Tensor | None, vocab_size: int, ignore_index: int) -> int:
    """Their checksum."""
    if labels.dtype not in (paddle.int32, paddle.int64):
        raise UsageError(f"labels must be an int32 or int64 tensor, got {labels.dtype}")
    if loss_mask is not None and loss_mask.shape != labels.shape:
        raise UsageError(f"loss_mask has shape {list(loss_mask.shape)}, but needs that of labels, {list(labels.shape)}")
    values = labels.numpy()
    wrong = values[(values != ignore_index) & ((values < 0) | (values >= vocab_size))]
    if wrong.size:
        raise UsageError(f"labels holds {wrong[0]}; use 0 to {vocab_size - 1}, or {ignore_index} to leave a token out")
    return zlib.crc32(values.tobytes())


def _shards_of(labels: Tensor, hidden: Tensor, mp: int) -> tuple[int, int, int]:
    """The labels as (outer, shard, inner), such that shard r holds those of rank r's hidden states."""
    ours, theirs = list(hidden.shape[:-1]), list(labels.shape)
    theirs = [math.prod(theirs)] if len(ours) == 1 else theirs
    if ours == theirs:
        return 1, 1, math.prod(ours)
    for axis in range(len(ours)):
        if theirs == [*ours[:axis], ours[axis] * mp, *ours[axis + 1 :]]:
            return math.prod(ours[:axis]), mp, math.prod(ours[axis:])
    raise UsageError(f"labels has shape {list(labels.shape)}, which does not fit hidden's, {list(hidden.shape)}")
