"""Warnings for the mismatches of convention that no shape gives away. Each says how to state what is meant."""

from __future__ import annotations

import warnings
from collections import deque

import numpy as np
import paddle
from paddle import Tensor

from ..compat.fleet_setup import broadcasts_inputs
from ..distributed import Group, gather_json
from ..distributed.mesh import hybrid_group
from ..planning.order import TokenOrder

_TELLING_LABELS = 16  # so many do not match the next token by chance
_padded: deque[tuple[np.ndarray, int]] = deque(maxlen=4)  # where `shard` last padded integers, and with what


def warn_of_foreign_slices(order: TokenOrder) -> None:
    """For tokens that reach attention beside a layout that has cut nothing: someone else cut them."""
    if order.mp > 1:
        _warn(
            "This layout shares each chunk among the mp ranks, but nothing was cut by its shard() or by shard_batch. "
            "ScatterOp gives those ranks other tokens, and so wrong attention. Cut the input with this layout."
        )
    elif order.order == "interleaved" and order.degree > 1 and len(order.pieces) > 1:
        _warn(
            "This layout interleaves the ranks' tokens, but nothing was cut by its shard() or by shard_batch. If your "
            'trainer gave each rank one slice of the sequence, attention is wrong unless you pass order="contiguous". '
            'If the tokens are interleaved, say so with order="interleaved".'
        )


def warn_of_repeated_gradient(x: Tensor, group: Group) -> None:
    """For an x that is sharded with no `grad_scale` stated."""
    mesh = hybrid_group()
    is_trained = paddle.is_grad_enabled() and not x.stop_gradient and (x.persistable or not x.is_leaf)
    if is_trained and group.nranks > 1 and mesh is not None and mesh.get_sep_parallel_world_size() > 1:
        _warn(
            "shard() gives every rank the whole gradient of x, and fleet sums gradients over sep, so the parameters "
            f'behind x would get {group.nranks} times theirs. Pass grad_scale="down", or "none" if that is meant.'
        )


def warn_of_broadcast_inputs() -> None:
    """For a layout that gives the mp ranks different tokens."""
    if broadcasts_inputs():
        _warn(
            "fleet.distributed_model will overwrite each mp rank's inputs with the first one's. If this layout cuts "
            'them outside the model, set strategy.hybrid_configs["mp_configs"].need_broadcast_data = False.'
        )


def warn_of_shifted_labels(input_ids: np.ndarray, labels: np.ndarray) -> None:
    """For labels that are about to be shifted."""
    if labels.shape != input_ids.shape:
        return
    telling = (labels[:, :-1] >= 0) & (input_ids[:, :-1] != input_ids[:, 1:])
    is_next = telling & (labels[:, :-1] == input_ids[:, 1:])
    if is_next.sum() >= max(_TELLING_LABELS, 0.9 * telling.sum()):  # a document's last label may be anything
        _warn(
            "Each label is already the next token, as PaddleNLP's loaders make them, and would be shifted again. "
            "Pass shift_labels=False, or give labels that line up with input_ids."
        )


def note_padding(order: TokenOrder, places: np.ndarray, x: Tensor, fill: float) -> None:
    """Labels lose their layout in a reshape or a cast, and their padding then looks like a class."""
    if x.dtype in (paddle.int32, paddle.int64) and fill >= 0 and places[-1] >= order.seq_len:
        _padded.append((places >= order.seq_len, int(fill)))


def warn_of_counted_padding(labels: np.ndarray, counted: np.ndarray, group: Group) -> None:
    """For labels that came with no layout. Every rank of the group calls it, and warns."""
    found = any(
        labels.size % padding.size == 0 and ((labels == fill) & counted).reshape(shape).swapaxes(0, axis)[padding].all()
        for padding, fill in _padded
        for shape, axis in (((-1, padding.size), 1), ((padding.size, -1), 0))
    )
    if any(gather_json(bool(found), group)):
        _warn(
            "These labels seem to end in the padding that layout.shard adds, which would count as a class. Pass "
            "layout= to the loss, or cut the labels with layout.shard(labels, fill=-100)."
        )


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)
